// The fleet-wide cards: contribution shares, staleness, traffic, temperature and rejections.

const MAX_SHARE_ROW_COUNT = 8;
const STALENESS_COLUMNS = { min: 6, max: 24 };
const LINE_COLORS = ["blue", "amber", "teal", "violet", "red", "grey"];

function drawShares(snapshot) {
  const rows = snapshot.devices
    .map(({ name, share, samples }) => ({ name, value: share, reference: samples / (snapshot.samples || 1) }))
    .sort((a, b) => b.value - a.value);
  if (!rows[0]?.value) {
    updateChildren(
      updateCard("shares", "By aggregation weight"),
      createEmptyMessage("No update is in the model."),
    );
    return;
  }
  // Up to two extra rows are shown, because that is clearer than a note about truncation.
  const visible = rows.length > MAX_SHARE_ROW_COUNT + 2 ? rows.slice(0, MAX_SHARE_ROW_COUNT) : rows;
  const combinedShare = formatPercent(visible.reduce((sum, { value }) => sum + value, 0));
  const note =
    visible === rows
      ? "By aggregation weight"
      : `The largest ${visible.length} of ${formatCount(countDevices(snapshot))}, together ${combinedShare}`;
  const maxRatio = Math.max(...visible.flatMap(({ value, reference }) => [value, reference]));
  const legend = createLegend([
    { color: "teal", name: "of the model" },
    { color: "tick", name: "of the samples" },
  ]);
  updateChildren(updateCard("shares", note), createBarList(visible, "teal", maxRatio), legend);
}

function drawStaleness({ staleness, jobs_kept_from: retainedFrom }) {
  if (!staleness.length) {
    updateChildren(
      updateCard("staleness", "Versions published during a job"),
      createEmptyMessage("No update has been accepted."),
    );
    return;
  }
  const totalUpdateCount = staleness.reduce((sum, [, updateCount]) => sum + updateCount, 0);
  const mean = staleness.reduce((sum, [versions, updateCount]) => sum + versions * updateCount, 0) / totalUpdateCount;
  const [maxStaleness] = staleness.at(-1);
  const binWidth = Math.ceil((maxStaleness + 1) / STALENESS_COLUMNS.max);
  const binCounts = Array(Math.max(STALENESS_COLUMNS.min, Math.floor(maxStaleness / binWidth) + 1)).fill(0);
  for (const [versions, updateCount] of staleness) binCounts[Math.floor(versions / binWidth)] += updateCount;
  const columns = binCounts.map((updateCount, index) => {
    const from = index * binWidth;
    const stalenessText =
      binWidth > 1
        ? `${formatCount(from)} to ${formatQuantity(from + binWidth - 1, "version")}`
        : formatQuantity(from, "version");
    const label = binWidth > 1 ? `${from}–${from + binWidth - 1}` : String(from);
    return {
      label,
      value: updateCount / totalUpdateCount,
      lines: [`${stalenessText} behind`, formatQuantity(updateCount, "update")],
    };
  });
  const body = updateCard(
    "staleness",
    `Mean ${formatNumber(mean, 2)}, at most ${formatQuantity(maxStaleness, "version")}`,
  );
  const prefix = retainedFrom ? `the last ${formatCount(totalUpdateCount)} ` : "";
  const name = `${prefix}updates, by versions behind on arrival`;
  drawColumnChart(body, "Updates by their staleness", columns, { color: "blue", name, format: formatShortPercent });
}

function drawTraffic({ run, traffic }) {
  const body = updateCard("traffic", `${formatBytes(run.bytes_up)} up and ${formatBytes(run.bytes_down)} down in all`);
  if (!traffic.length) {
    updateChildren(body, createEmptyMessage("No job has been assigned."));
    return;
  }
  const getPoints = (column) => [[0, traffic[0][column]], ...traffic.map((row) => [row[0], row[column]])];
  const series = [
    { name: "up, from devices", color: "teal", points: getPoints(1) },
    { name: "down, to devices", color: "violet", points: getPoints(2) },
  ];
  drawLineChart(body, "Traffic over time", series, {
    seconds: run.seconds,
    format: (rate) => `${formatBytes(rate)}/s`,
  });
}

function drawTemperature({ run, temperatures, devices }) {
  const reportingCount = devices.filter((device) => device.temperature_c != null).length;
  if (!reportingCount) {
    updateChildren(
      updateCard("temperature", "Of each board's processor"),
      createEmptyMessage("No board has reported one."),
    );
    return;
  }
  const throttled = devices.filter((device) => device.throttled).length;
  const prefix = reportingCount > temperatures.length ? `The hottest ${temperatures.length} of ` : "Of ";
  const body = updateCard(
    "temperature",
    `${prefix}${formatQuantity(reportingCount, "board")}, ${throttled || "none"} throttled`,
  );
  const series = temperatures.map((line, index) => ({ ...line, color: LINE_COLORS[index] }));
  const scale = {
    seconds: run.seconds,
    format: (celsius) => `${formatNumber(celsius)} °C`,
    includedValues: [],
    minStep: 5,
  };
  drawLineChart(body, "Temperature over time", series, scale);
}

function drawRejections({ refusals }) {
  const createEntry = ({ device, seconds, what, reason }) =>
    createElement(
      "div",
      "rejection",
      createElement(
        "p",
        "",
        createElement("span", "time", `at ${formatDuration(seconds)}`),
        createElement("b", "", device),
        ` ${what}`,
      ),
      createElement("p", "reason", reason),
    );
  const body = updateCard("rejections", "Updates refused and jobs declined, newest first");
  updateChildren(body, ...(refusals.length ? refusals.map(createEntry) : [createEmptyMessage("None.")]));
}
