// The evidence panel: the selected client's scores compared with its peers', and its recovery condition.

const MAX_SIGNALS = 4;
const MAX_CLASSES = 12;
const MAX_ACCURACY_DEFICIT = 0.2; // this far below the peers, a class's bar turns red

class EvidencePanel {
  constructor(onSelectRound) {
    this.onSelectRound = onSelectRound;
    getElement("show-matrix").onclick = () => getElement("clients").scrollIntoView();
    this.scores = new Chart("scores", {
      lines: [
        { label: "peers' highest", legend: "unflagged peers", colour: "muted", width: 0, band: true },
        { label: "peers' lowest", colour: "muted", width: 0 },
        { label: "threshold", legend: "threshold", colour: "flagged", width: 1.5, dash: [5, 4] },
        { label: "this client", legend: "this client", colour: "accent" },
      ],
      format: formatNumber,
      height: 140,
      getEmptyText: () => "None of its updates in these rounds has a score.",
      onSelectRound,
    });
  }

  /** Scrolls to the panel if the layout puts it below the matrix. */
  reveal() {
    if (!getElement("show-matrix").checkVisibility()) return;
    hideTooltip();
    getElement("evidence").scrollIntoView();
  }

  render({ status, history, bounds }, client, columns, column, findingDetails) {
    getElement("evidence").hidden = !client;
    if (!client) return;
    updateChildren(getElement("standing"), ...renderStanding(client), ...renderSelfReports(client, status));
    const scoredColumns = columns.filter(({ cells }) =>
      [...cells.values()].some((cell) => isDefined(cell.score)),
    );
    const rows = scoredColumns.map(({ cells }) => {
      const clientCell = cells.get(client.name);
      const peers = [...cells.values()].filter(
        (cell) => cell !== clientCell && isDefined(cell.score) && !cell.flagged,
      );
      const scores = peers.map((cell) => cell.score);
      const band = scores.length ? [Math.max(...scores), Math.min(...scores)] : [null, null];
      return [...band, clientCell?.threshold ?? null, clientCell?.score ?? null];
    });
    this.scores.render(
      scoredColumns.map((column) => column.round),
      [0, 1, 2, 3].map((i) => rows.map((row) => row[i])),
      groupMarkers(history.marks.filter(([, , name]) => name === client.name)),
    );
    const round = column?.round;
    renderPager(
      getElement("round-stepper"),
      "",
      round > bounds[0] && (() => this.onSelectRound(round - 1)),
      round < bounds[1] && (() => this.onSelectRound(round + 1)),
    );
    updateChildren(
      getElement("finding"),
      ...(column ? renderUpdate(round, column.cells.get(client.name), findingDetails) : []),
      ...(findingDetails ? renderFindingDetails(findingDetails, history.classes) : []),
    );
  }
}

/** Returns the column of the client's last flag, else of its last decided update, else the last. */
function getDefaultColumn(name, columns) {
  const findLastWith = (field) => columns.findLast(({ cells }) => cells.get(name)?.[field]);
  return findLastWith("flagged") ?? findLastWith("outcome") ?? columns.at(-1);
}

const createField = (label, text) =>
  createElement("p", createElement("b", `${label}: `), escapeControls(text));

function renderStanding(client) {
  const until = client.until ? ` until ${formatFullTime(client.until)}` : "";
  const { retracted, reinstated, ban_round: banRound, ban_time: banTime } = client;
  const hasEvidence = isDefined(client.evidence) && client.ban_at > 0;
  return [
    createElement("h2", escapeControls(client.name), ...getClientLabels(client).map(createBadge)),
    client.invited && createElement("p", "It has not joined yet."),
    client.reason && createField(client.by_operator ? `By an operator${until}` : "Why", client.reason),
    banTime &&
      createField("Since", (isDefined(banRound) ? `round ${banRound}, ` : "") + formatFullTime(banTime)),
    retracted.length && createField("Retracted", formatRounds(retracted)),
    reinstated.length && createField("Reinstated by a rollback", formatRounds(reinstated)),
    hasEvidence &&
      createElement(
        "p",
        renderBars([
          {
            name: "Summed evidence",
            fraction: client.evidence / (2 * client.ban_at),
            reference: 0.5,
            isAnomalous: client.evidence >= client.ban_at,
            label: `${formatNumber(client.evidence)}, ban at ${formatNumber(client.ban_at)}`,
          },
        ]),
      ),
    client.outlook && createElement("p.recovery", ...renderInlineCode(client.outlook)),
  ];
}

function renderSelfReports({ name, privacy }, { site_evaluation: evaluation }) {
  const report = evaluation?.sites.find((site) => site.client === name);
  const metric = evaluation?.ranking_metric;
  return [
    report &&
      createField(
        "On its own data",
        `${metric} ${formatSiteValue(report.metrics, metric)} in round ${report.round}`,
      ),
    privacy &&
      createField(
        "Privacy spend",
        `epsilon ${formatNumber(privacy.epsilon)} of ${formatNumber(privacy.max_epsilon)}` +
          (privacy.exhausted ? ", exhausted" : ""),
      ),
  ];
}

/** Describes the update of `round`. `cell` is undefined if that round did not select the client. */
function renderUpdate(round, cell, details) {
  const sampleWeight = details?.sample_weight;
  const weightNote = isDefined(sampleWeight) ? ` (${formatNumber(sampleWeight)} by sample count)` : "";
  return [
    createElement(
      "h3",
      `Round ${round}: ${cell?.outcome ?? describeUpdateStatus(cell)}`,
      details && createElement("small", escapeControls(details.reason)),
    ),
    cell?.outcome && createField("Update", describeUpdateStatus(cell)),
    isDefined(cell?.score) &&
      createField("Score", `${formatNumber(cell.score)}, threshold ${formatNumber(cell.threshold)}`),
    isDefined(cell?.weight) && createField("Weight", formatNumber(cell.weight) + weightNote),
  ];
}

function renderFindingDetails(finding, classes) {
  const { threshold, signals, class_accuracy: accuracies, peer_accuracy: peerAccuracies } = finding;
  const parts = [];
  const strongest = Object.entries(signals ?? {})
    .sort((a, b) => b[1] - a[1])
    .slice(0, MAX_SIGNALS);
  if (strongest.length) {
    const scale = Math.max(2 * threshold, strongest[0][1]);
    const createRow = ([name, value]) => ({
      name,
      fraction: value / scale,
      reference: threshold / scale,
      isAnomalous: value > threshold,
      label: formatNumber(value),
    });
    parts.push(
      createElement("h3", "Strongest signals", createElement("small", "the tick is the threshold")),
      renderBars(strongest.map(createRow)),
    );
  }
  if (accuracies) {
    let rows = accuracies.flatMap((fraction, i) => {
      const reference = peerAccuracies[i];
      const deficit = (reference ?? fraction) - fraction;
      const row = {
        name: classes?.[i] ?? `${i}`,
        fraction,
        reference,
        deficit,
        label: formatPercent(fraction, 0),
      };
      return isDefined(fraction) ? [{ ...row, isAnomalous: deficit >= MAX_ACCURACY_DEFICIT }] : [];
    });
    const truncationNote = rows.length > MAX_CLASSES ? `the ${MAX_CLASSES} weakest of ${rows.length}; ` : "";
    if (truncationNote) rows = rows.sort((a, b) => b.deficit - a.deficit).slice(0, MAX_CLASSES);
    parts.push(
      createElement(
        "h3",
        "Accuracy by class",
        createElement("small", `${truncationNote}the tick is the peers' median`),
      ),
      renderBars(rows),
    );
  }
  return parts;
}

function renderBars(rows) {
  const toWidth = (fraction) => formatPercent(Math.min(1, Math.max(0, fraction)));
  const cells = rows.flatMap(({ name, fraction, reference, isAnomalous, label }) => [
    createElement("span", escapeControls(name)),
    createElement(
      `span.gauge.${isAnomalous ? "anomalous" : ""}`,
      isAnomalous && reference > fraction && applyStyle(createElement("u"), { width: toWidth(reference) }),
      applyStyle(createElement("i"), { width: toWidth(fraction) }),
      isDefined(reference) && applyStyle(createElement("b"), { left: toWidth(reference) }),
    ),
    createElement("span", label),
  ]);
  return createElement("span.gauges", ...cells);
}
