// Line charts over rounds, drawn by uPlot.

const MARKER_STYLES = {
  "client.banned": { label: "banned", colour: "flagged" },
  "client.disconnected": { label: "disconnected", colour: "flagged" },
  "client.unbanned": { label: "unbanned", colour: "trusted" },
  "operator.rollback": { label: "rollback", colour: "secondary" },
};
const getFont = (pixels) => `${pixels}px Inter, system-ui, sans-serif`;

/** Groups `events` into one marker for each event name and round, with the rollbacks first. */
function groupMarkers(events) {
  const groups = new Map();
  for (const [round, event, client, restoredRound] of events) {
    const key = `${round}/${event}`;
    if (!groups.has(key)) groups.set(key, { round, ...MARKER_STYLES[event], restoredRound, clients: [] });
    if (client) groups.get(key).clients.push(client);
  }
  const isRollback = ({ restoredRound }) => isDefined(restoredRound);
  const markers = [...groups.values()].sort((a, b) => isRollback(b) - isRollback(a));
  return markers.map(({ clients, label, ...marker }) => {
    if (isRollback(marker)) return { ...marker, label: `${label} to ${marker.restoredRound}` };
    const clientLabel = clients.length > 2 ? `${clients.length} clients` : clients.join(", ");
    return { ...marker, label: `${clientLabel} ${label}` };
  });
}

class Chart {
  #plot;
  #markers = [];

  /** `lines` are { label, colour, dash, area, band }; `band` shades down to the next line. */
  constructor(id, { lines, format, height = 170, getEmptyText, hasMarkerLabels, clampRange, onSelectRound }) {
    Object.assign(this, {
      container: getElement(id),
      lines,
      format,
      height,
      getEmptyText,
      hasMarkerLabels,
      clampRange,
      onSelectRound,
    });
  }

  render(rounds, values, markers = []) {
    this.#markers = markers;
    if (!values.some((line) => line.some(isDefined))) {
      this.#plot?.destroy();
      this.#plot = null;
      updateChildren(this.container, createElement("p.empty", this.getEmptyText()));
      return;
    }
    const data = [rounds, ...values];
    if (!this.#plot) this.#createPlot(data);
    this.#plot.batch((plot) => {
      plot.setSize({ width: this.container.clientWidth, height: this.height });
      plot.setData(data);
    });
  }

  #createPlot(data) {
    const axis = {
      stroke: () => getThemeColour("muted"),
      font: getFont(11),
      ticks: { show: false },
      grid: { stroke: () => getThemeColour("line"), width: 1 },
    };
    const options = {
      width: this.container.clientWidth,
      height: this.height,
      padding: [this.hasMarkerLabels ? 28 : 10, 18, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false } },
      scales: {
        x: { time: false, range: (_, min, max) => (min < max ? [min, max] : [min - 1, max + 1]) },
        y: {
          range: (_, min, max) =>
            (this.clampRange ?? ((...limits) => limits))(...uPlot.rangeNum(min, max, 0.1, true)),
        },
      },
      axes: [
        {
          ...axis,
          size: 24,
          grid: { show: false },
          incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 5e3, 1e4, 1e5],
        },
        { ...axis, size: 50, space: 30, values: (_, ticks) => ticks.map((tick) => this.format(tick, 0)) },
      ],
      series: [{}, ...this.lines.map(createSeries)],
      bands: this.lines.flatMap(({ band, colour }, i) =>
        band ? [{ series: [i + 1, i + 2], fill: () => `${getThemeColour(colour)}30` }] : [],
      ),
      hooks: {
        draw: [(plot) => this.#drawMarkers(plot)],
        setCursor: [(plot) => this.#showCursorTooltip(plot)],
      },
    };
    this.container.replaceChildren();
    const plot = (this.#plot = new uPlot(options, data, this.container));
    plot.over.onmouseleave = hideTooltip;
    plot.over.onclick = () => isDefined(plot.cursor.idx) && this.onSelectRound(plot.data[0][plot.cursor.idx]);
    const legendLines = this.lines.filter((line) => line.legend);
    const createLegendSample = ({ colour, band }) =>
      applyStyle(createElement(band ? "i" : "i.strip"), {
        background: `var(--${colour})`,
        opacity: band ? 0.3 : 1,
      });
    this.container.append(
      createElement(
        "ul.legend",
        ...legendLines.map((line) => createElement("li", createLegendSample(line), line.legend)),
      ),
    );
  }

  #showCursorTooltip(plot) {
    const { idx, left, top } = plot.cursor;
    if (!isDefined(idx) || left < 0) return;
    const rect = plot.over.getBoundingClientRect();
    const round = plot.data[0][idx];
    showTooltip(rect.left + left, rect.top + top, [
      `Round ${round}`,
      ...this.lines.map(({ label }, i) => `${label}: ${this.format(plot.data[i + 1][idx])}`),
      ...this.#markers.filter((marker) => marker.round === round).map((marker) => marker.label),
    ]);
  }

  #drawMarkers(plot) {
    const { ctx, bbox } = plot;
    const pixelRatio = uPlot.pxRatio;
    const tiers = [[], []]; // the [left, right] of each label, in two rows; earlier markers have priority
    ctx.save();
    Object.assign(ctx, {
      font: getFont(11 * pixelRatio),
      textAlign: "left",
      textBaseline: "bottom",
      lineWidth: pixelRatio,
    });
    ctx.setLineDash([3 * pixelRatio, 3 * pixelRatio]);
    for (const { round, colour, label } of this.#markers) {
      if (round < plot.scales.x.min || round > plot.scales.x.max) continue;
      const x = Math.round(plot.valToPos(round, "x", true)) + 0.5;
      ctx.strokeStyle = ctx.fillStyle = getThemeColour(colour);
      ctx.globalAlpha = this.#markers.length > 20 ? 0.3 : 1; // many opaque markers would hide the curve
      ctx.beginPath();
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
      ctx.stroke();
      ctx.globalAlpha = 1;
      const text = label.length > 32 ? `…${label.slice(-30)}` : label;
      const width = ctx.measureText(text).width;
      const left = Math.max(bbox.left, Math.min(x - width / 2, bbox.left + bbox.width - width));
      const right = left + width + 8 * pixelRatio;
      const tier = tiers.findIndex((spans) => spans.every((span) => left >= span[1] || right <= span[0]));
      if (this.hasMarkerLabels && tier >= 0) {
        ctx.fillText(text, left, bbox.top - (2 + 12 * tier) * pixelRatio);
        tiers[tier].push([left, right]);
      }
    }
    ctx.restore();
  }
}

function createSeries({ colour, dash, area, width = 2 }) {
  const stroke = () => getThemeColour(colour);
  const shouldShowPoints = (plot) => width > 0 && !dash && plot.data[0].length <= 40;
  return {
    stroke,
    width,
    dash,
    spanGaps: true,
    fill: area ? () => `${getThemeColour(colour)}14` : undefined,
    points: { show: shouldShowPoints, size: 4, fill: stroke },
  };
}
