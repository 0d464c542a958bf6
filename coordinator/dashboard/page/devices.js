// The searchable, sortable device table. Only the first `rowLimit` rows are rendered, whatever the fleet's size.

const INITIAL_ROW_LIMIT = 25;
const STATE_COLORS = {
  training: "teal",
  fetching: "blue",
  uploading: "blue",
  resting: "amber",
  unavailable: "violet",
  absent: "amber",
  departed: "red",
};

const createNumberColumn = (title, field, format) => ({
  title,
  className: "number",
  getValue: (device) => device[field],
  format,
});
const DEVICE_COLUMNS = [
  { title: "Device", getValue: (device) => device.name },
  { title: "State", getValue: (device) => device.state, format: createStateBadge },
  { title: "Group", className: "number", getValue: (device) => device.group?.toString() },
  createNumberColumn("Samples", "samples", formatCount),
  createNumberColumn("Updates", "updates", formatCount),
  createNumberColumn("Refused", "refused", formatCount),
  createNumberColumn("Share", "share", formatPercent),
  createNumberColumn("Mean staleness", "mean_staleness", (mean) => mean.toFixed(1)),
  createNumberColumn("Training loss", "training_loss", formatMetric),
  createNumberColumn("Held out", "held_out_samples", formatCount),
  createNumberColumn("Held\u2011out accuracy", "held_out_accuracy", formatPercent),
  createNumberColumn("Held\u2011out loss", "held_out_loss", formatMetric),
  createNumberColumn("Personal accuracy", "personal_accuracy", formatPercent),
  createNumberColumn("Personal loss", "personal_loss", formatMetric),
  { title: "Serves", getValue: (device) => ({ true: "personal", false: "global" })[device.serves_personal] },
  createNumberColumn("°C", "temperature_c", formatCount),
  { title: "Remarks", className: "wrapping remarks", getValue: getRemarks },
  {
    title: "Board",
    getValue: (device) => device.board,
    getTitle: (device) => `Covey ${device.agent}, ${device.backend}`,
  },
];

/** While `column` is null, devices with remarks are sorted first. */
const deviceTable = { column: null, isDescending: false, rowLimit: INITIAL_ROW_LIMIT };

function createStateBadge(state) {
  return createElement("span", `state ${STATE_COLORS[state] ?? "grey"}`, state);
}

function getRemarks(device) {
  const remarks = [
    device.unavailable,
    device.problem,
    device.cut_short && `cut short: ${device.cut_short}`,
    device.throttled && "throttled",
    device.undervoltage && "undervoltage",
    ...Object.entries(device.skipped).map(([kind, skippedCount]) => `${kind}: ${formatCount(skippedCount)}`),
  ];
  return remarks.filter(Boolean).join("; ") || null;
}

function setUpDeviceTable(redraw) {
  for (const column of DEVICE_COLUMNS) {
    const button = createElement("button", "", column.title);
    button.onclick = () => {
      deviceTable.isDescending = deviceTable.column === column && !deviceTable.isDescending;
      deviceTable.column = column;
      redraw();
    };
    column.header = query("#devices thead tr").appendChild(createElement("th", column.className, button));
  }
  query("#devices input").oninput = redraw;
  query("#devices .show-more").onclick = () => {
    deviceTable.rowLimit *= 2;
    redraw();
  };
}

function compareDevices(a, b) {
  const { column, isDescending } = deviceTable;
  if (!column) return !getRemarks(a) - !getRemarks(b) || compareNames(a.name, b.name);
  const first = column.getValue(a);
  const second = column.getValue(b);
  if (first == null || second == null) return (first == null) - (second == null);
  return (isDescending ? -1 : 1) * (typeof first === "string" ? compareNames(first, second) : first - second);
}

function drawDevices(snapshot) {
  query("#devices").hidden = !snapshot.devices.length;
  const searchText = query("#devices input").value.trim().toLowerCase();
  const getSearchableText = (device) =>
    [device.name, device.state, getRemarks(device), device.board].join(" ").toLowerCase();
  const matches = snapshot.devices
    .filter((device) => getSearchableText(device).includes(searchText))
    .sort(compareDevices);
  const visible = matches.slice(0, deviceTable.rowLimit);
  // A column is hidden if all its values are empty or zero.
  const columns = DEVICE_COLUMNS.filter((column) => snapshot.devices.some(column.getValue));
  for (const column of DEVICE_COLUMNS) {
    column.header.hidden = !columns.includes(column);
    if (column !== deviceTable.column) column.header.removeAttribute("aria-sort");
    else column.header.setAttribute("aria-sort", deviceTable.isDescending ? "descending" : "ascending");
  }
  const createRow = (device) => createElement("tr", "", ...columns.map((column) => createDeviceCell(column, device)));
  updateChildren(query("#devices tbody"), ...visible.map(createRow));
  query("#devices .show-more").hidden = visible.length === matches.length;

  const totalCount = countDevices(snapshot);
  const notes = [
    visible.length < totalCount
      ? `${formatCount(visible.length)} of ${formatQuantity(totalCount, "device")}`
      : formatQuantity(totalCount, "device"),
    `${formatQuantity(snapshot.samples, "sample")} in all`,
    snapshot.devices.length < totalCount && `this page has ${formatCount(snapshot.devices.length)}; the CSV lists all`,
  ];
  updateCard("devices", notes.filter(Boolean).join(", "));
}

function createDeviceCell({ className, getValue, format = String, getTitle }, device) {
  const value = getValue(device);
  if (value == null) return createElement("td", className, className === "number" ? MISSING_VALUE : "");
  const cell = createElement("td", className, format(value));
  if (getTitle) cell.title = getTitle(device);
  return cell;
}
