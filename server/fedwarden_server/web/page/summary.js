// The run summary: header, alerts, tiles, trend charts and event list.

const EVENT_SEVERITIES = {
  "client.unbanned": "trusted",
  "client.banned": "banned",
  "client.disconnected": "banned",
};

function getRunState(status) {
  if (status.finished) return [status.stopped_early ? "Complete (stopped early)" : "Complete", "trusted"];
  if (!status.running) return ["Stopped", "disconnected"];
  if (!status.responsive) return ["Not responding", "banned"];
  if (status.paused) return ["Paused", "suspect"];
  return status.concerns.length ? ["Needs attention", "suspect"] : ["Running", "trusted"];
}

function describeProgress(status) {
  if (status.finished) return `The run is complete. ${status.export_advice}`;
  if (!status.running) return "The coordinator is not running. `fedwarden serve` resumes the run.";
  if (status.concerns.some(({ message }) => message === status.waiting)) return ""; // it is a banner
  return capitalize(status.waiting || `verified up to round ${status.vetted_round}`);
}

/** `failureLabel` is set if the last request to the coordinator has failed or is overdue. */
function renderHeader({ status, isLive, updatedAt }, failureLabel) {
  const [label, severity] = failureLabel && !status.finished ? [failureLabel, "banned"] : getRunState(status);
  Object.assign(getElement("state"), {
    textContent: embeddedData ? `Report · ${label}` : label,
    className: `badge ${severity}`,
  });
  updateChildren(getElement("run"), escapeControls(`${status.model} · ${status.defence}`));
  document.title = `${label} · round ${status.round} · Fedwarden`;

  const isStale = severity === "banned";
  const messages = status.concerns.map(({ message }) => capitalize(message));
  if (failureLabel) {
    messages.unshift(
      `The coordinator does not respond. This is its state as of ${formatFullTime(updatedAt)}. ` +
        "`fedwarden status` and `fedwarden report FILE.html` work without it.",
    );
  } else if (isStale) {
    messages.unshift("The coordinator is frozen or overloaded, so the connections shown may be out of date.");
  }
  updateChildren(
    getElement("alerts"),
    ...messages.map((message) => createElement("p", ...renderInlineCode(message))),
  );
  document.body.classList.toggle("stale", isStale);
  updateChildren(
    getElement("progress"),
    !isLive && createElement("b", `${embeddedData ? "Report of" : "As of"} ${formatFullTime(updatedAt)}. `),
    ...(isStale ? [] : renderInlineCode(describeProgress(status))),
  );
}

function createTile(title, value, annotation, meter, note) {
  return createElement(
    "section",
    createElement("h2", title),
    createElement("p", createElement("strong", value), annotation),
    meter ?? createElement("div.meter.blank"),
    createElement("p.muted", ...renderInlineCode(note)),
  );
}

function createMeter(parts, total) {
  const bars = parts.filter(([size]) => size > 0);
  return createElement(
    "div.meter",
    ...bars.map(([size, severity]) =>
      applyStyle(createElement(`i.${severity}`), { width: formatPercent(size / total) }),
    ),
  );
}

function renderTiles({ status, history }) {
  const { last_done: lastCompleted, standings, clients } = status;
  const connectedCount = clients.filter((client) => client.connected).length;
  const offlineCount = clients.filter((client) => client.offline).length;
  const otherStandings = Object.entries({ ...standings, offline: offlineCount }).filter(
    ([standing, n]) => n && standing !== "trusted",
  );
  const clientCounts = [
    `${formatCount(standings.trusted)} trusted`,
    status.invited && `${formatCount(status.invited)} invited`,
    status.running && `${formatCount(connectedCount)} connected`,
  ];
  const standingBadges = otherStandings.map(([standing, n]) =>
    createElement(`small.coloured.${standing}`, `${formatCount(n)} ${standing} `),
  );
  const statusCounts = Object.entries(lastCompleted.fates).sort((a, b) => b[1] - a[1]);
  const severities = { used: "trusted", retracted: "banned", refused: "banned", "left out": "banned" };
  updateChildren(
    getElement("tiles"),
    createTile(
      "Round",
      formatCount(status.round),
      createElement("small", `of ${formatCount(status.rounds)}`),
      createMeter([[lastCompleted.round, ""]], status.rounds),
      `verified up to round ${status.vetted_round}`,
    ),
    createQualityTile(status, history),
    createTile(
      "Clients",
      formatCount(clients.length),
      createElement("span", ...standingBadges),
      createMeter(
        Object.entries(standings).map(([standing, n]) => [n, standing]),
        clients.length,
      ),
      clientCounts.filter(Boolean).join(" · "),
    ),
    createTile(
      lastCompleted.round ? `Round ${lastCompleted.round} took` : "Last round",
      formatDuration(lastCompleted.seconds.round),
      createElement(
        "span",
        lastCompleted.flagged && createElement("small.coloured.banned", `${lastCompleted.flagged} flagged `),
        lastCompleted.unanalysed && createElement("small", `${lastCompleted.unanalysed} not analysed`),
      ),
      createMeter(
        statusCounts.map(([name, n]) => [n, severities[name] ?? "suspect"]),
        statusCounts.reduce((sum, [, n]) => sum + n, 0),
      ),
      statusCounts.length
        ? `updates: ${statusCounts.map(([name, n]) => `${formatCount(n)} ${name}`).join(" · ")}`
        : "no updates",
    ),
  );
}

/** Formats `value` of a series in `history.metrics` with the digits that the log uses. */
function formatMetric({ is_percentage: isPercentage }, value) {
  if (isPercentage) return formatPercent(value);
  const magnitude = Math.abs(value);
  if (!isDefined(value) || (value && (magnitude < 0.01 || magnitude >= 1e6))) return formatNumber(value);
  return value.toFixed(magnitude < 10 ? 3 : 1);
}

const formatTick = (value) => String(Number(value.toPrecision(4)));

// A custom task's metric keeps its name as written.
const getMetricTitle = ({ name, label }) =>
  name === label && !["accuracy", "loss", "perplexity", "precision", "recall"].includes(name)
    ? escapeControls(name)
    : capitalize(label);

function createQualityTile({ last_done: { round, metrics }, best }, history) {
  const [primary] = history.metrics;
  const values = new Map(Object.entries(metrics));
  const value = values.get(primary.name);
  if (!isDefined(value)) {
    const note = best
      ? `undefined in round ${round} · best in round ${best.round}`
      : round
        ? "no validation result"
        : "no round is verified yet";
    return createTile(getMetricTitle(primary), "–", "", null, note);
  }
  const change = value - (primary.values[history.quality.findLastIndex(([n]) => n < round)] ?? value);
  const size = primary.is_percentage
    ? `${(100 * Math.abs(change)).toFixed(1)} points`
    : Math.abs(change).toFixed(Math.abs(value) < 10 ? 3 : 1);
  const severity = change > 0 === primary.higher_is_better ? "trusted" : "suspect";
  const secondary = ["recall", "loss"]
    .map((name) => history.metrics.find((series) => series.name === name))
    .find((series) => series && series !== primary && values.has(series.name));
  const notes = [
    secondary && `${secondary.label} ${formatMetric(secondary, values.get(secondary.name))}`,
    best && `best ${formatMetric(primary, best.metrics[primary.name])} in round ${best.round}`,
  ];
  return createTile(
    getMetricTitle(primary),
    formatMetric(primary, value),
    parseFloat(size) > 0 && createElement(`small.coloured.${severity}`, `${change < 0 ? "▼" : "▲"} ${size}`),
    primary.higher_is_better && value <= 1 ? createMeter([[value, ""]], 1) : null,
    notes.filter(Boolean).join(" · "),
  );
}

class TrendCharts {
  constructor(onSelectRound) {
    const createEmptyText = (message) => () =>
      this.source.status.last_done.round ? message : "No round is verified yet.";
    const clampToZero = (_, max) => [0, max];
    this.metric = new Chart("metric", {
      lines: [{ colour: "accent", area: true }],
      format: (value, digits) => {
        if (digits !== 0) return formatMetric(this.series, value);
        return this.series.is_percentage ? `${formatNumber(100 * value)}%` : formatTick(value);
      },
      clampRange: (min, max) => {
        const values = this.series.values.filter(isDefined);
        const isScore = this.series.higher_is_better && values.every((value) => value <= 1);
        return [values.some((value) => value < 0) ? min : Math.max(0, min), isScore ? Math.min(1, max) : max];
      },
      getEmptyText: createEmptyText("This metric needs validation data."),
      hasMarkerLabels: true,
      onSelectRound,
    });
    this.loss = new Chart("loss", {
      lines: [{ label: "loss", colour: "secondary", area: true }],
      format: formatNumber,
      getEmptyText: createEmptyText("Loss needs validation data."),
      onSelectRound,
    });
    const colours = { round: "muted", training: "accent", transfer: "tertiary", analysis: "secondary" };
    this.timing = new Chart("timing", {
      lines: Object.entries(colours).map(([part, colour]) => ({
        label: ["training", "transfer"].includes(part) ? `slowest ${part}` : part,
        legend: part,
        colour,
        width: 1.5,
      })),
      format: formatDuration,
      height: 152,
      clampRange: clampToZero,
      getEmptyText: () => "No round has closed yet.",
      onSelectRound,
    });
  }

  render(source, columns) {
    this.source = source;
    const { quality, metrics, marks } = this.source.history;
    const [rounds, loss] = [0, 2].map((i) => quality.map((row) => row[i]));
    const markers = groupMarkers(marks);
    const select = getElement("metric-name");
    if (!select.length) select.append(...metrics.map((series) => new Option(getMetricTitle(series))));
    this.series = metrics[select.selectedIndex];
    this.metric.lines[0].label = this.series.label;
    const { best, last_done: lastCompleted } = this.source.status;
    const isBestEarlier = best && best.round < lastCompleted.round;
    const bestMarkers = isBestEarlier ? [{ round: best.round, colour: "accent", label: "best" }] : [];
    const metricMarkers = [...markers, ...bestMarkers];
    this.metric.render(rounds, [this.series.values], metricMarkers);
    const rollbacks = getRollbacks(source.history).map(
      ([round, , , restoredRound]) => `round ${round} restored the model of round ${restoredRound}`,
    );
    updateChildren(getElement("rollbacks"), rollbacks.length && `Rollback: ${rollbacks.join("; ")}.`);
    this.loss.render(rounds, [loss], markers);
    const closedColumns = columns.filter((column) => isDefined(column.seconds.round));
    const parts = this.timing.lines.map(({ legend }) =>
      closedColumns.map((column) => column.seconds[legend]),
    );
    this.timing.render(
      closedColumns.map((column) => column.round),
      parts,
    );
  }
}

function renderEvents({ history }) {
  const events = history.events.filter(
    ({ name }) => getElement("show-rounds").checked || name !== "round.done",
  );
  const items = events.toReversed().map(({ time, level, name, message }) => {
    const severity = EVENT_SEVERITIES[name] ?? (level === "info" ? "" : "suspect");
    const timestamp = Object.assign(createElement("time", formatTime(time)), {
      title: formatFullTime(time),
    });
    return createElement(
      "li",
      timestamp,
      createElement(`b.${severity}`, name),
      createElement("span", ...renderInlineCode(message)),
    );
  });
  updateChildren(
    getElement("events"),
    ...(items.length ? items : [createElement("p.empty", "Nothing has happened yet.")]),
  );
}
