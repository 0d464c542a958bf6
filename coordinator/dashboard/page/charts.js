// Line, column and bar charts, each drawn at its displayed width.

const CHART = { height: 184, top: 8, right: 10, bottom: 22 };
const MAX_MARKER_COUNT = 15;
const TICK_CHARACTER_PX = 6.6;
const TIME_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400];

function getNiceStep(minStep) {
  const power = 10 ** Math.floor(Math.log10(minStep));
  return power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= minStep * 0.999);
}

function getMultiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  return Array.from({ length: Math.floor(to / step + 1e-9) - first + 1 }, (_, index) => (first + index) * step);
}

function getTimeTicks(from, to, width) {
  const minStep = (to - from) / Math.max(2, width / 85);
  if (minStep < 0.5) return getMultiples(getNiceStep(minStep), from, to);
  return getMultiples(TIME_STEPS_S.find((step) => step >= minStep) ?? 86400 * Math.ceil(minStep / 86400), from, to);
}

function getValueTicks(low, high, minStep) {
  const step = Math.max(minStep, getNiceStep((high - low || Math.abs(high) || 1) / 4));
  const bottom = Math.floor(low / step) * step;
  return getMultiples(step, bottom, Math.max(bottom + step, Math.ceil(high / step) * step));
}

/** Returns an empty chart whose grid covers the values from `low` to `high`. */
function createChartFrame(body, label, { low, high, format, minStep = 0 }) {
  const width = body.clientWidth;
  const ticks = getValueTicks(low, high, minStep);
  const left = 10 + TICK_CHARACTER_PX * Math.max(...ticks.map((tick) => format(tick).length));
  const right = width - CHART.right;
  const baseline = CHART.height - CHART.bottom;
  const y = (value) => baseline - ((baseline - CHART.top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  const svg = createSvgElement("svg", { class: "chart", height: CHART.height, role: "img", "aria-label": label });
  for (const tick of ticks) {
    const gridY = Math.round(y(tick)) + 0.5;
    svg.append(
      createSvgElement("line", { class: "grid", x1: left, x2: right, y1: gridY, y2: gridY }),
      createSvgElement("text", { x: left - 7, y: gridY + 4, "text-anchor": "end" }, format(tick)),
    );
  }
  const addXLabel = (x, text) => {
    const anchor = x + (TICK_CHARACTER_PX * text.length) / 2 > width ? "end" : "middle";
    svg.append(createSvgElement("text", { x, y: CHART.height - 5, "text-anchor": anchor }, text));
  };
  return { svg, left, right, baseline, y, addXLabel };
}

/**
 * Draws a line chart in `body`. Each series has a `name`, a `color` and `points` of [seconds, value], and may be
 * `filled` or `dashed`. The y axis also covers `includedValues`.
 */
function drawLineChart(
  body,
  label,
  series,
  { seconds, format, formatTooltip = format, includedValues = [0], minStep },
) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value)).concat(includedValues);
  const range = { low: Math.min(...values), high: Math.max(...values), format, minStep };
  const { svg, left, right, baseline, y, addXLabel } = createChartFrame(body, label, range);
  const totalSeconds = seconds || 1;
  const x = (time) => left + ((right - left) * time) / totalSeconds;
  for (const tick of getTimeTicks(0, totalSeconds, right - left)) addXLabel(x(tick), formatDuration(tick));
  for (const { color, points, filled, dashed } of series) {
    const path = `M${points.map(([time, value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join("L")}`;
    if (filled)
      svg.append(createSvgElement("path", { class: `area ${color}`, d: `${path}V${baseline}H${x(points[0][0])}Z` }));
    svg.append(createSvgElement("path", { class: `curve ${color}${dashed ? " dashed" : ""}`, d: path }));
    // With few points the line is mostly interpolation, so each point gets a marker.
    for (const [time, value] of dashed ? [] : points.slice(points.length > MAX_MARKER_COUNT ? -1 : 0)) {
      svg.append(createSvgElement("circle", { class: `solid ${color}`, cx: x(time), cy: y(value), r: 3 }));
    }
  }
  const cursor = svg.appendChild(createSvgElement("path", { class: "cursor" }));
  svg.onpointerleave = () => cursor.removeAttribute("d");
  attachTooltip(svg, (pointX) => {
    const [time] = findNearestPoint(
      series.flatMap(({ points }) => points),
      (totalSeconds * (pointX - left)) / (right - left),
    );
    cursor.setAttribute("d", `M${x(time)},${CHART.top}V${baseline}`);
    const createTooltipLine = ({ name, color, points }) =>
      createElement("span", `key ${color}`, `${name}: ${formatTooltip(findNearestPoint(points, time)[1])}`);
    return [
      `At ${formatDuration(time)}`,
      ...series.filter(({ points }) => points[0][0] <= time).map(createTooltipLine),
    ];
  });
  body.replaceChildren(svg, createLegend(series));
}

function findNearestPoint(points, time) {
  return points.reduce((best, point) => (Math.abs(point[0] - time) < Math.abs(best[0] - time) ? point : best));
}

/** Draws a column chart in `body`. Each column has a `label`, a `value` and the `lines` of its tooltip. */
function drawColumnChart(body, label, columns, { color, name, format }) {
  const range = { low: 0, high: Math.max(...columns.map(({ value }) => value)), format };
  const { svg, left, right, baseline, y, addXLabel } = createChartFrame(body, label, range);
  const columnSpacing = (right - left) / columns.length;
  const labelInterval = Math.ceil((10 + TICK_CHARACTER_PX * columns.at(-1).label.length) / columnSpacing);
  columns.forEach(({ label, value }, index) => {
    const height = value && Math.max(1.5, baseline - y(value));
    const bounds = {
      x: left + columnSpacing * (index + 0.12),
      y: baseline - height,
      width: columnSpacing * 0.76,
      height,
    };
    svg.append(createSvgElement("rect", { class: `solid ${color}`, rx: 2, ...bounds }));
    if (index % labelInterval === 0) addXLabel(left + columnSpacing * (index + 0.5), label);
  });
  attachTooltip(svg, (pointX) => columns[Math.floor((pointX - left) / columnSpacing)]?.lines);
  body.replaceChildren(svg, createLegend([{ color, name }]));
}

/** Returns horizontal bars. Each row has a `name`, a ratio as its `value`, and optionally a `reference` ratio. */
function createBarList(rows, color, maxRatio) {
  const createBarPart = (className, property, ratio) => {
    const part = createElement("div", className);
    part.style[property] = `${(100 * ratio) / maxRatio}%`;
    return part;
  };
  const cells = rows.flatMap(({ name, value, reference }) => [
    Object.assign(createElement("span", "", name), { title: name }),
    createElement(
      "div",
      "track",
      createBarPart("fill", "width", value),
      reference == null ? "" : createBarPart("tick", "left", reference),
    ),
    createElement("span", "amount", formatPercent(value)),
  ]);
  return createElement("div", `bars ${color}`, ...cells);
}
