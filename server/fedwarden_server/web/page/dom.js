// DOM and formatting helpers. Text enters the page only as text nodes, never as markup.

const getElement = (id) => document.getElementById(id);
const getThemeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Creates an element from a "tag.class" selector. Falsy children are dropped. */
function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.filter(Boolean));
  return node;
}

function applyStyle(node, style) {
  Object.assign(node.style, style);
  return node;
}

/** Escapes control characters, which could otherwise hide or reorder the text around them. */
const escapeControls = (text) =>
  text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u${c.codePointAt(0).toString(16).padStart(4, "0")}`);

/** Splits `text` into nodes, with the parts in backticks as <code>. */
const renderInlineCode = (text) =>
  escapeControls(text)
    .split("`")
    .map((part, i) => (i % 2 ? createElement("code", part) : part));

/** Replaces the children only if they differ, so that a refresh keeps the selection and scroll position. */
function updateChildren(node, ...children) {
  const updated = node.cloneNode(false);
  updated.append(...children.filter(Boolean));
  if (!updated.isEqualNode(node)) node.replaceChildren(...updated.childNodes);
}

const isDefined = (value) => value !== null && value !== undefined;
const formatNumber = (value) => (isDefined(value) ? String(Number(value.toPrecision(3))) : "–");
// These round the exact value, and a tie to even, so that the page agrees with the log.
const DECIMAL_FORMATS = [0, 1].map(
  (n) =>
    new Intl.NumberFormat("en", {
      minimumFractionDigits: n,
      maximumFractionDigits: n,
      roundingMode: "halfEven",
    }),
);
const formatPercent = (value, digits = 1) =>
  isDefined(value) ? `${DECIMAL_FORMATS[digits].format((100 * value).toFixed(20))}%` : "–";
const formatCount = (value) => value.toLocaleString("en");
const TIME_FIELDS = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit" };
const formatTime = (seconds, fields) =>
  new Date(1000 * seconds).toLocaleString("en-GB", { ...TIME_FIELDS, ...fields });
const formatFullTime = (seconds) => formatTime(seconds, { year: "numeric", timeZoneName: "short" });
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const getClientLabels = ({ invited, standing, offline }) =>
  [invited ? "invited" : standing, offline && "offline"].filter(Boolean);
const createRange = (first, last) => Array.from({ length: last - first + 1 }, (_, i) => first + i);
const createBadge = (standing) => createElement(`span.badge.${standing}`, standing);

/** Formats ascending round numbers as "round 3" or "rounds 3-5, 9". */
function formatRounds(rounds) {
  const ranges = Object.values(Object.groupBy(rounds, (round, i) => round - i)).map((range) =>
    range.length > 1 ? `${range[0]}-${range.at(-1)}` : range[0],
  );
  return `round${rounds.length > 1 ? "s" : ""} ${ranges.join(", ")}`;
}

function formatDuration(seconds) {
  if (!isDefined(seconds)) return "–";
  if (seconds >= 7200) return `${formatNumber(seconds / 3600)} h`;
  if (seconds >= 120) return `${formatNumber(seconds / 60)} min`;
  return seconds >= 1 || seconds === 0 ? `${formatNumber(seconds)} s` : `${formatNumber(1000 * seconds)} ms`;
}

function showTooltip(x, y, lines) {
  const tooltip = getElement("tooltip");
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => createElement("p", escapeControls(line))));
  tooltip.hidden = false;
  tooltip.style.left = `${Math.max(4, Math.min(x + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.min(y + 14, innerHeight - tooltip.offsetHeight - 4)}px`;
}

function hideTooltip() {
  getElement("tooltip").hidden = true;
}

/** Renders a label and two buttons. A button without a handler is disabled. */
function renderPager(nav, label, onPrevious, onNext) {
  if (!nav.firstChild) {
    nav.append(createElement("span"), createElement("button", "‹"), createElement("button", "›"));
    nav.children[1].ariaLabel = "Previous";
    nav.children[2].ariaLabel = "Next";
  }
  nav.firstChild.textContent = `${label} `;
  [onPrevious, onNext].forEach((action, i) => {
    const state = { onclick: action || null, disabled: !action, hidden: !onPrevious && !onNext };
    Object.assign(nav.children[i + 1], state);
  });
}
