// Data sources: the coordinator's HTTP API, or the JSON embedded in a report.

function parseColumn({ round, seconds, cells }) {
  const entries = cells.map(([client, standing, fate, score, threshold, flagged, outcome, weight]) => [
    client,
    { standing, fate, score, threshold, flagged, outcome, weight },
  ]);
  return { round, seconds, cells: new Map(entries) };
}

const getRollbacks = (history) => history?.marks.filter(([, event]) => event === "operator.rollback") ?? [];

/** Fetches only what may have changed, so that an open tab costs the coordinator little. */
class LiveSource {
  isLive = true;
  columns = new Map();
  #detailsCache = new Map();
  #isAwaitingStop = false;

  async #fetchJson(topic, parameters) {
    const url = `api/${topic}?${new URLSearchParams(parameters)}`;
    const response = await fetch(url, { signal: AbortSignal.timeout(30_000) });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }

  async refresh() {
    const status = await this.#fetchJson("status");
    if (status.last_event !== this.status?.last_event) {
      const history = await this.#fetchJson("course");
      // A rollback can change the status of an update in any round.
      if (`${getRollbacks(history)}` !== `${getRollbacks(this.history)}`) this.columns.clear();
      this.history = history;
      this.#detailsCache.clear();
    }
    this.status = status;
    this.updatedAt = Date.now() / 1000;
  }

  /**
   * Calls `onStop` with a `ReportSource` of the final state when the coordinator stops. This is a
   * long poll, because a timed poll would miss that moment, and a hidden tab makes none.
   */
  async awaitStop(onStop) {
    if (this.#isAwaitingStop) return;
    this.#isAwaitingStop = true;
    try {
      const response = await fetch("api/final");
      if (response.status !== 200) return; // too many pages are waiting; the next poll retries
      const report = await response.json();
      Object.assign(report.status, { running: false, waiting: "" });
      for (const client of report.status.clients) client.offline = false;
      onStop(new ReportSource(report));
    } catch (error) {
      console.warn(error);
    } finally {
      this.#isAwaitingStop = false;
    }
  }

  get bounds() {
    return [1, this.status.round];
  }

  async loadColumns(first, last) {
    const { status } = this;
    const { last_event: version, last_done: lastCompleted } = status;
    // An upload records no event, so a round in progress is fetched at every poll.
    const isCurrent = (column) =>
      column && (column.isFinal || (column.isCompleted ? column.version === version : column.status === status));
    const firstStaleRound = createRange(first, last).find((round) => !isCurrent(this.columns.get(round)));
    if (!firstStaleRound) return;
    for (const column of await this.#fetchJson("grid", { round: last, last: last - firstStaleRound + 1 })) {
      // Until then, a ban can still retract one of its updates.
      const isFinal = column.round <= lastCompleted.round - this.history.retraction_window;
      const isCompleted = column.round <= lastCompleted.round;
      this.columns.set(column.round, { ...parseColumn(column), status, version, isCompleted, isFinal });
    }
    for (const round of this.columns.keys()) {
      if (round < first || round > last) this.columns.delete(round);
    }
  }

  async getFindingDetails(client, round) {
    const key = `${round}/${client}`;
    if (!this.#detailsCache.has(key))
      this.#detailsCache.set(key, await this.#fetchJson("closeup", { client, round }));
    const details = this.#detailsCache.get(key);
    return details?.round === round ? details : null; // the API falls back to an earlier round
  }
}

class ReportSource {
  isLive = false;

  constructor({ status, course: history, grid, closeups: findings, created_at: updatedAt }) {
    Object.assign(this, { status, history, findings, updatedAt });
    this.columns = new Map(grid.map((column) => [column.round, parseColumn(column)]));
    this.bounds = [grid.at(0)?.round ?? 1, grid.at(-1)?.round ?? 0];
  }

  loadColumns() {}

  getFindingDetails(client, round) {
    return this.findings.find((finding) => finding.client === client && finding.round === round);
  }
}
