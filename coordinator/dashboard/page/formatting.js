// Number formatting.

const MISSING_VALUE = "–";
const integerFormat = new Intl.NumberFormat("en");

function formatCount(value) {
  return value == null ? MISSING_VALUE : integerFormat.format(value);
}

function formatQuantity(value, noun) {
  return `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
}

function formatNumber(value, digits = 3) {
  if (value == null) return MISSING_VALUE;
  const magnitude = Math.abs(value);
  if (magnitude !== 0 && (magnitude < 0.001 || magnitude >= 1e6)) return value.toExponential(1);
  return String(Number(value.toPrecision(digits)));
}

/** Keeps trailing zeros, so that table columns align and a live value keeps its width. */
function formatMetric(value) {
  return Math.abs(value) >= 0.001 && Math.abs(value) < 999 ? value.toPrecision(3) : formatNumber(value);
}

function formatPercent(ratio) {
  if (ratio == null) return MISSING_VALUE;
  return `${ratio > 0 && ratio < 0.01 ? (100 * ratio).toPrecision(2) : (100 * ratio).toFixed(1)}%`;
}

function formatShortPercent(ratio) {
  return `${formatNumber(100 * ratio)}%`;
}

function formatPercentagePoints(ratio) {
  return `${(100 * ratio).toFixed(1)} points`;
}

function formatBytes(value) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value / 0.9995 || 1) / 3)));
  return `${formatNumber(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function formatDuration(seconds) {
  if (seconds < 60) return `${formatNumber(seconds)} s`;
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const totalSeconds = Math.round(seconds);
  const unitIndex = units.findIndex(([magnitude]) => totalSeconds >= magnitude);
  const [[large, largeName], [small, smallName]] = units.slice(unitIndex);
  const remainder = Math.floor((totalSeconds % large) / small);
  return `${Math.floor(totalSeconds / large)} ${largeName}${remainder ? ` ${remainder} ${smallName}` : ""}`;
}
