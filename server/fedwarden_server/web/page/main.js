// Holds the user's selection, and renders the page when it or the data changes.

const MAX_VISIBLE_ROUNDS = 60;
const MAX_VISIBLE_ROUNDS_ON_PHONE = 20; // so that a cell is wide enough to tap
const POLL_INTERVAL_MILLISECONDS = 1000;
const MAX_POLL_INTERVAL_MILLISECONDS = 10_000;
const RESPONSE_TIMEOUT_MILLISECONDS = 4000; // then the page warns, but keeps waiting

const embeddedData = JSON.parse(getElement("data").textContent);
const liveSource = embeddedData ? null : new LiveSource();
let source = liveSource ?? new ReportSource(embeddedData);
const selection = { client: null, round: null, lastRound: null }; // null follows the run
let displayedRound;
let queue = Promise.resolve();

const trendCharts = new TrendCharts(selectRound);
const evidencePanel = new EvidencePanel(selectRound);
const roundMatrix = new RoundMatrix(selectCell, moveSelection, updateSelection);

/** Selects `round`, limited to the rounds that exist, and moves the matrix to it if necessary. */
function selectRound(round) {
  const [minRound, maxRound] = source.bounds;
  round = Math.max(minRound, Math.min(round, maxRound));
  const lastRound = round + 5 < maxRound ? round + 5 : null;
  return updateSelection({ round, ...(isRoundVisible(round) ? {} : { lastRound }) });
}

/** Selects `client`, and `round` if it is given. */
async function selectCell(client, round) {
  selection.client = client;
  await (isDefined(round) ? selectRound(round) : updateSelection({ round: null }));
  evidencePanel.reveal();
}

/** Selects `client`, and the round that is `offset` after the selected one. */
function moveSelection(client, offset) {
  selection.client = client;
  selectRound((selection.round ?? displayedRound ?? 0) + offset);
}

function getVisibleRounds() {
  const [minRound, maxRound] = source.bounds;
  const limit = matchMedia("(max-width: 560px)").matches ? MAX_VISIBLE_ROUNDS_ON_PHONE : MAX_VISIBLE_ROUNDS;
  const roundCount = Math.min(limit, source.history.most_rounds);
  const last = Math.min(maxRound, Math.max(selection.lastRound ?? maxRound, minRound + roundCount - 1));
  return [Math.max(minRound, last - roundCount + 1), last, roundCount];
}

function isRoundVisible(round) {
  const [first, last] = getVisibleRounds();
  return first <= round && round <= last;
}

async function render() {
  const [first, last, roundCount] = getVisibleRounds();
  const [minRound, maxRound] = source.bounds;
  await source.loadColumns(first, last);
  const columns = createRange(first, last).map((round) => source.columns.get(round));
  const ranked = rankClients(source.status.clients, columns);
  const client = ranked.find(({ name }) => name === selection.client) ?? ranked[0];
  const column =
    columns.find(({ round }) => round === selection.round) ?? getDefaultColumn(client?.name, columns);
  const findingDetails = client && column && (await source.getFindingDetails(client.name, column.round));
  displayedRound = column?.round;

  renderHeader(source);
  renderTiles(source);
  renderEvents(source);
  renderSiteMetrics(source);
  renderPrivacySpends(source);
  trendCharts.render(source, columns);
  evidencePanel.render(source, client, columns, column, findingDetails);
  roundMatrix.render(source, ranked, columns, { client: client?.name, round: displayedRound });
  renderPager(
    getElement("round-pager"),
    last ? `rounds ${first}–${last}` : "",
    first > minRound && (() => updateSelection({ lastRound: first - 1, round: null })),
    last < maxRound &&
      (() =>
        updateSelection({ lastRound: last + roundCount < maxRound ? last + roundCount : null, round: null })),
  );
}

/** Runs tasks one at a time, so that a slow response cannot overwrite a newer one. */
function enqueueTask(task) {
  const showFailure = (label) => source.isLive && source.status && renderHeader(source, label);
  queue = queue.then(async () => {
    const timer = setTimeout(showFailure, RESPONSE_TIMEOUT_MILLISECONDS, "Not responding");
    try {
      await task();
    } catch (error) {
      console.warn(error);
      showFailure(error.name === "TimeoutError" ? "Not responding" : "No connection");
    }
    clearTimeout(timer);
  });
  return queue;
}

function updateSelection(changes) {
  Object.assign(selection, changes);
  return enqueueTask(render);
}

const showFinalState = (finalSource) =>
  enqueueTask(() => {
    source = finalSource;
    return render();
  });

const refreshPage = () =>
  enqueueTask(async () => {
    await liveSource.refresh();
    source = liveSource;
    liveSource.awaitStop(showFinalState);
    await render();
  });

/** Polls after a stop too, so that the page follows a restarted coordinator. */
async function pollSource(previousDuration = 0) {
  const startTime = performance.now();
  if (!document.hidden || !source.status) await refreshPage();
  // The delay grows with the response time, which limits the load on a busy coordinator. One slow
  // response does not count, so that the page recovers at once from a stall.
  const duration = performance.now() - startTime;
  const delay = Math.max(POLL_INTERVAL_MILLISECONDS, 8 * Math.min(duration, previousDuration));
  setTimeout(pollSource, Math.min(MAX_POLL_INTERVAL_MILLISECONDS, delay), duration);
}

getElement("metric-name").onchange = () => updateSelection();
getElement("show-rounds").onchange = () => updateSelection();
addEventListener("resize", () => updateSelection());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => updateSelection());
if (liveSource) pollSource();
else updateSelection();
