// The tables of what sites report: their metrics and their privacy spends, the worst first.

const MAX_SITE_ROWS = 50;

const createTableRow = (selector, cellTag, cells) =>
  createElement(selector, ...cells.map((text) => createElement(cellTag, escapeControls(text))));

// A metric's name is a site's own text, so it may be that of an inherited property.
const formatSiteValue = (metrics, name) =>
  metrics && Object.hasOwn(metrics, name) ? formatNumber(metrics[name]) : "–";

function renderSiteMetrics({ status: { site_evaluation: evaluation, site_training: training } }) {
  const summary = evaluation ?? training;
  getElement("sites").hidden = !summary;
  if (!summary) return;
  const names = [...new Set([summary.ranking_metric, ...Object.keys(summary.pooled)])];
  const trainingByClient = new Map(training?.sites.map((site) => [site.client, site.metrics]));
  const trainingNames = evaluation && training ? [training.ranking_metric] : [];
  const formatValues = (metrics, trainingMetrics) => [
    ...names.map((name) => formatSiteValue(metrics, name)),
    ...trainingNames.map((name) => formatSiteValue(trainingMetrics, name)),
  ];
  const rows = summary.sites
    .slice(0, MAX_SITE_ROWS)
    .map(({ client, samples, metrics, is_pooled: isPooled }) =>
      createTableRow(isPooled ? "tr" : "tr.muted", "td", [
        isPooled ? client : `${client} (banned: not in the mean)`,
        formatCount(samples),
        ...formatValues(metrics, trainingByClient.get(client)),
      ]),
    );
  const header = ["Site", "Examples", ...names, ...trainingNames.map((name) => `training ${name}`)];
  const meanCells = ["Weighted mean of sites' values", "", ...formatValues(summary.pooled, training?.pooled)];
  const subject = evaluation
    ? `verified model of round ${summary.round}, on each site's held-out data`
    : `local training in round ${summary.round}`;
  const ranking = `${summary.higher_is_better ? "lowest" : "highest"} ${summary.ranking_metric}`;
  const omittedCount = summary.sites.length - rows.length;
  updateChildren(
    getElement("sites"),
    createElement("h2", "Sites ", createElement("small", `${subject}; self-reported`)),
    evaluation?.worst_site &&
      createElement("p", escapeControls(`Worst served: ${summary.worst_site}, with the ${ranking}`)),
    createElement(
      "table",
      createTableRow("tr", "th", header),
      createTableRow("tr.mean", "td", meanCells),
      ...rows,
    ),
    omittedCount && createElement("p.muted", `and ${formatCount(omittedCount)} more`),
  );
}

function renderPrivacySpends({ status: { clients } }) {
  const getSpentFraction = ({ privacy }) => privacy.epsilon / privacy.max_epsilon;
  const sites = clients.filter((c) => c.privacy).sort((a, b) => getSpentFraction(b) - getSpentFraction(a));
  getElement("privacy").hidden = !sites.length;
  const rows = sites
    .slice(0, MAX_SITE_ROWS)
    .map(({ name, privacy: { epsilon, max_epsilon: maxEpsilon, delta, exhausted } }) =>
      createTableRow(exhausted ? "tr.coloured.suspect" : "tr", "td", [
        exhausted ? `${name} (exhausted: skips rounds)` : name,
        ...[epsilon, maxEpsilon, delta].map(formatNumber),
      ]),
    );
  const omittedCount = sites.length - rows.length;
  updateChildren(
    getElement("privacy"),
    createElement("h2", "Privacy spend ", createElement("small", "DP-SGD, over all runs; self-reported")),
    createElement("table", createTableRow("tr", "th", ["Site", "Epsilon", "Budget", "Delta"]), ...rows),
    omittedCount && createElement("p.muted", `and ${formatCount(omittedCount)} more`),
  );
}
