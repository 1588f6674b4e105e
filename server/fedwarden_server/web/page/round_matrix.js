// The round matrix: a row for each client and a cell for each round.

const ROWS_PER_PAGE = 16;
const MAX_CELL_WIDTH = 44;
const ROUND_OFFSETS_BY_KEY = {
  ArrowLeft: -1,
  ArrowRight: 1,
  ArrowUp: 0,
  ArrowDown: 0,
  Home: -Infinity,
  End: Infinity,
};
const SEVERITY = { banned: 3, disconnected: 3, suspect: 2, trusted: 0 };

const getScoreRatio = ({ score, threshold }) => (threshold > 0 ? score / threshold : 0);

const UPDATE_STATUS_TEXTS = {
  asked: "no answer yet",
  pending: "received, awaiting analysis",
  undone: "undone by a rollback",
  reinstated: "reinstated by a rollback",
};
const describeUpdateStatus = (cell) => (cell ? (UPDATE_STATUS_TEXTS[cell.fate] ?? cell.fate) : "not selected");

/** Sorts by standing; then overridden, offline and joined clients first; then by flags and name. */
function rankClients(clients, columns) {
  const collator = new Intl.Collator("en", { numeric: true });
  const flagCounts = new Map();
  for (const { cells } of columns) {
    for (const [name, cell] of cells) if (cell.flagged) flagCounts.set(name, (flagCounts.get(name) ?? 0) + 1);
  }
  const getPriority = (c) =>
    1000 * (8 * SEVERITY[c.standing] + 4 * c.by_operator + 2 * c.offline - c.invited) +
    (flagCounts.get(c.name) ?? 0);
  return clients.toSorted((a, b) => getPriority(b) - getPriority(a) || collator.compare(a.name, b.name));
}

function describeCell(name, round, cell) {
  return [
    `${name}, round ${round}`,
    isDefined(cell?.score)
      ? `${cell.outcome}: score ${formatNumber(cell.score)}, threshold ${formatNumber(cell.threshold)}`
      : cell?.outcome,
    `update: ${describeUpdateStatus(cell)}`,
    isDefined(cell?.weight) && `weight ${formatNumber(cell.weight)}`,
    cell?.standing && `${cell.standing} when the round closed`,
  ];
}

class RoundMatrix {
  page = 0;
  #rows = new Map(); // kept between refreshes, so that the keyboard's focus survives them
  #columns = [];
  #axis = createElement("div.row", createElement("span"), createElement("span"), createElement("canvas"));

  constructor(onSelect, onMove, onChange) {
    Object.assign(this, { onSelect, onMove, onChange });
    getElement("filter").oninput = () => this.#setPage(0);
  }

  render({ history }, ranked, columns, selection) {
    const filterText = getElement("filter").value.trim().toLowerCase();
    const matches = ranked.filter(
      (c) => c.name.toLowerCase().includes(filterText) || getClientLabels(c).includes(filterText),
    );
    const lastPage = Math.max(0, Math.ceil(matches.length / ROWS_PER_PAGE) - 1);
    this.page = Math.min(this.page, lastPage);
    const first = this.page * ROWS_PER_PAGE;
    const pageClients = matches.slice(first, first + ROWS_PER_PAGE);
    renderPager(
      getElement("client-pager"),
      lastPage ? `${first + 1}–${first + pageClients.length} of ${formatCount(matches.length)}` : "",
      this.page > 0 && (() => this.#setPage(this.page - 1)),
      this.page < lastPage && (() => this.#setPage(this.page + 1)),
    );

    this.#columns = columns;
    this.#rows = new Map(
      pageClients.map(({ name }) => [name, this.#rows.get(name) ?? this.#createRow(name)]),
    );
    const emptyText = ranked.length ? "No client matches." : "No client has been invited yet.";
    const rows = pageClients.length
      ? [this.#axis, ...this.#rows.values()]
      : [createElement("p.empty", emptyText)];
    const container = getElement("matrix");
    if (rows.length !== container.children.length || rows.some((row, i) => row !== container.children[i])) {
      const focused = document.activeElement;
      container.replaceChildren(...rows);
      if (container.contains(focused)) focused.focus({ preventScroll: true });
    }
    container.style.setProperty(
      "--name",
      `${Math.min(24, 2 + Math.max(4, ...pageClients.map(({ name }) => name.length)))}ch`,
    );
    const hasOfflineClient = pageClients.some((client) => client.offline);
    container.classList.toggle("has-offline", hasOfflineClient);
    const names = [
      "score-low",
      "score-high",
      "flagged",
      "foreground",
      "muted",
      "accent",
      "suspect",
      "banned",
      "disconnected",
    ];
    const colours = Object.fromEntries(names.map((name) => [name, getThemeColour(name)]));
    for (const client of pageClients) {
      const row = this.#rows.get(client.name);
      updateChildren(row.children[1], ...getClientLabels(client).map(createBadge));
      row.classList.toggle("selected", client.name === selection.client);
      const marks = history.marks.filter(([, , name]) => name === client.name);
      this.#paintRow(row.lastChild, client.name, marks, colours);
    }
    if (pageClients.length) this.#paintAxis(this.#axis.lastChild, selection.round, colours);
  }

  #setPage(page) {
    this.page = page;
    this.onChange();
  }

  #createRow(name) {
    const canvas = createElement("canvas");
    const row = createElement(
      "div.row",
      createElement("button", escapeControls(name)),
      createElement("span"),
      canvas,
    );
    const getColumnAt = (event) =>
      event.target === canvas && this.#columns[Math.floor(event.offsetX / this.#getCellWidth(canvas))];
    row.dataset.client = name;
    row.onclick = (event) => this.onSelect(name, getColumnAt(event)?.round);
    row.onkeydown = (event) => this.#handleKey(row, event);
    row.onmouseleave = hideTooltip;
    row.onmousemove = (event) => {
      const column = getColumnAt(event);
      if (column)
        showTooltip(event.clientX, event.clientY, describeCell(name, column.round, column.cells.get(name)));
      else hideTooltip();
    };
    return row;
  }

  #handleKey(row, event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const targetRow = { ArrowUp: row.previousSibling, ArrowDown: row.nextSibling }[event.key] ?? row;
    const roundOffset = ROUND_OFFSETS_BY_KEY[event.key];
    if (!isDefined(roundOffset) || !targetRow.dataset.client) return;
    event.preventDefault();
    targetRow.firstChild.focus();
    this.onMove(targetRow.dataset.client, roundOffset);
  }

  #getCellWidth(canvas) {
    return Math.min(MAX_CELL_WIDTH, canvas.clientWidth / this.#columns.length);
  }

  #resetCanvas(canvas) {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const ctx = canvas.getContext("2d");
    ctx.scale(devicePixelRatio, devicePixelRatio);
    return [ctx, this.#getCellWidth(canvas)];
  }

  #paintAxis(canvas, selectedRound, colours) {
    const [ctx, step] = this.#resetCanvas(canvas);
    const tickInterval = [1, 2, 5, 10, 20, 50].find((n) => n * step >= 30);
    Object.assign(ctx, { font: getFont(11), textAlign: "center" });
    this.#columns.forEach(({ round }, i) => {
      const halfWidth = ctx.measureText(round).width / 2;
      const middle = Math.max(halfWidth, Math.min((i + 0.5) * step - 1, canvas.clientWidth - halfWidth));
      ctx.fillStyle = round === selectedRound ? colours.accent : colours.muted;
      if (round % tickInterval === 0) ctx.fillText(round, middle, 14);
      if (round === selectedRound) ctx.fillRect(i * step, 18, step - 2, 2);
    });
  }

  #paintRow(canvas, name, marks, colours) {
    const [ctx, step] = this.#resetCanvas(canvas);
    this.#columns.forEach(({ round, cells }, i) => {
      const left = Math.round(i * step);
      const width = Math.round((i + 1) * step) - left;
      const cell = cells.get(name);
      if (cell) paintCell(ctx, cell, left, width - (step > 8 ? 2 : 1), colours);
      // No round selects a disconnected client, so only the events record that standing.
      const isDisconnected =
        marks.findLast(([eventRound]) => eventRound < round)?.[1] === "client.disconnected";
      const standing = cell ? cell.standing : isDisconnected && "disconnected";
      if (standing && standing !== "trusted") {
        ctx.fillStyle = colours[standing];
        ctx.fillRect(left, 18, width, 3);
      }
    });
  }
}

function paintCell(ctx, cell, left, width, colours) {
  const shape = new Path2D();
  if (["asked", "missed", "skipped", "refused", "discarded"].includes(cell.fate)) {
    shape.roundRect(left + 0.5, 1.5, width - 1, 15, 2);
    ctx.strokeStyle = { asked: colours["score-low"], refused: colours.flagged }[cell.fate] ?? colours.muted;
    ctx.stroke(shape);
    return;
  }
  const fillShape = (colour, alpha) => {
    Object.assign(ctx, { fillStyle: colour, globalAlpha: alpha });
    ctx.fill(shape);
    ctx.globalAlpha = 1;
  };
  shape.roundRect(left, 1, width, 16, 2);
  if (cell.fate === "pending") fillShape(colours.accent, 0.45);
  else if (cell.outcome === "not analysed") fillShape(colours.muted, 0.45);
  else if (cell.flagged) fillShape(colours.flagged, 1);
  else {
    fillShape(colours["score-low"], 1);
    fillShape(colours["score-high"], Math.min(1, Math.max(0, 2 * getScoreRatio(cell) - 1)));
  }
  const [middle, halfLength] = [left + width / 2, Math.min(5, width / 2)];
  const [start, end] = [middle - halfLength, middle + halfLength];
  const stroke = { retracted: `M${start} 14L${end} 4`, undone: `M${start} 9.5H${end}` }[cell.fate];
  if (stroke) {
    ctx.strokeStyle = colours.foreground;
    ctx.stroke(new Path2D(stroke));
  }
}
