// The timeline of each device's jobs and absences. It uses a canvas, because there may be ten thousand spans.

const REJECTED = { color: "red", name: "refused" };
// Indexed by `JobOutcome` in coordinator/state/event_log.py.
const OUTCOMES = [
  { color: "blue", name: "accepted" },
  { color: "teal", name: "accepted, cut short" },
  REJECTED,
  { color: "grey", name: "no update" },
];
const IN_PROGRESS = { color: "pale-blue", name: "under way" };
const ABSENT = { color: "absent", name: "absent", isAbsence: true };
const UNAVAILABLE = { color: "unavailable", name: "takes no jobs", isAbsence: true };
const PRUNED = { color: "line", name: "jobs no longer kept" };
const TIMELINE = { row: 22, bar: 14, thinBar: 2, axis: 22, maxRowCount: 32, largeFleetRowCount: 16 };

const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** Returns spans with a `kind`, and `from` and `to` in seconds. Absences come last, so they are drawn on top. */
function getSpans({ jobs, absences, job_since: jobSince }, { run, jobs_kept_from: retainedFrom }) {
  const span = (kind, startMs, length, details) => ({
    kind,
    from: startMs / 1000,
    to: (startMs + length) / 1000,
    ...details,
  });
  return [
    ...(retainedFrom ? [{ kind: PRUNED, from: 0, to: retainedFrom }] : []),
    ...jobs.map(([startMs, length, outcome, staleness]) => span(OUTCOMES[outcome], startMs, length, { staleness })),
    ...(jobSince == null ? [] : [{ kind: IN_PROGRESS, from: jobSince, to: run.seconds }]),
    ...absences.map(([startMs, length, reason]) => span(reason ? UNAVAILABLE : ABSENT, startMs, length, { reason })),
  ];
}

function drawTimeline(snapshot) {
  const canvas = query("#timeline canvas");
  const searchText = query("#timeline input").value.trim().toLowerCase();
  const matches = snapshot.devices.filter(({ name }) => name.toLowerCase().includes(searchText));
  const isLargeFleet = matches.length > TIMELINE.maxRowCount;
  const devices = (isLargeFleet ? getLongestAbsentDevices(matches) : matches).sort((a, b) =>
    compareNames(a.name, b.name),
  );
  const totalNote = matches.length < countDevices(snapshot) ? ` of ${formatCount(countDevices(snapshot))}` : "";
  const note = isLargeFleet
    ? `${formatCount(matches.length)}${totalNote} devices counted, ` +
      `then a row for the ${devices.length} that were absent longest`
    : "One row for each device";
  const retainedFrom = snapshot.absences_kept_from;
  const body = updateCard(
    "timeline",
    retainedFrom ? `${note}. Absences before ${formatDuration(retainedFrom)} are no longer kept` : note,
  );
  if (isLargeFleet) drawActivityChart(matches, snapshot);
  else updateChildren(query("#timeline .activity"));
  canvas.hidden = !devices.length;
  if (!devices.length) {
    updateChildren(body, createEmptyMessage(searchText ? "No device has such a name." : "No device has joined."));
    return;
  }

  const view = createTimelineView(canvas, devices, snapshot.run.seconds || 1);
  const rows = devices.map((device) => getSpans(device, snapshot).filter(({ to }) => to >= view.from));
  drawTimelineFrame(view, devices);
  const kinds = [...OUTCOMES, IN_PROGRESS, ABSENT, UNAVAILABLE, PRUNED];
  const drawnKinds = drawSpans(view, rows, new Map(kinds.map((kind) => [kind, view.getColor(kind.color)])));
  updateChildren(body, createLegend(kinds.filter((kind) => drawnKinds.has(kind))));
  attachTooltip(canvas, (x, y) => {
    const index = Math.floor(y / TIMELINE.row);
    const span = rows[index]?.findLast(({ from, to }) => view.x(from) - 1 <= x && x <= view.x(to) + 1);
    return devices[index] && [devices[index].name, ...(span ? describeSpan(span) : [])];
  });
}

function getLongestAbsentDevices(devices) {
  const totals = devices.map((device) => [device, device.absences.reduce((sum, [, length]) => sum + length, 0)]);
  return totals
    .sort((a, b) => b[1] - a[1])
    .slice(0, TIMELINE.largeFleetRowCount)
    .map(([device]) => device);
}

/** Resizes the canvas, and returns its drawing context and coordinate mapping. */
function createTimelineView(canvas, devices, to) {
  const { row } = TIMELINE;
  const width = canvas.clientWidth;
  const baseline = row * devices.length;
  canvas.style.height = `${baseline + TIMELINE.axis}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = (baseline + TIMELINE.axis) * devicePixelRatio;
  const context = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `12px ${style.fontFamily}`;
  context.textBaseline = "middle";
  const widestName = Math.max(...devices.map(({ name }) => context.measureText(name).width)) + 12;
  const left = Math.ceil(Math.min(widestName, 0.3 * width));
  const from = Math.max(0, to - Number(query("#timeline select").value));
  const x = (seconds) => left + ((width - left) * Math.max(0, seconds - from)) / (to - from);
  return { context, width, baseline, left, row, from, to, x, getColor: (name) => style.getPropertyValue(`--${name}`) };
}

function drawTimelineFrame({ context, width, baseline, left, row, from, to, x, getColor }, devices) {
  context.fillStyle = getColor("text");
  devices.forEach(({ name }, index) =>
    context.fillText(truncateStart(context, name, left - 10), 0, row * (index + 0.5)),
  );
  context.font = context.font.replace("12px", "11px");
  for (const tick of getTimeTicks(from, to, width - left)) {
    const text = formatDuration(tick);
    const tickX = Math.round(x(tick));
    const textWidth = context.measureText(text).width;
    context.fillStyle = getColor("line");
    context.fillRect(tickX, 0, 1, baseline + 3);
    context.fillStyle = getColor("muted");
    context.fillText(text, Math.max(0, Math.min(tickX - textWidth / 2, width - textWidth)), baseline + 14);
  }
}

/** Truncates the start of `name` to fit `maxWidth`, because device names usually differ at the end. */
function truncateStart(context, name, maxWidth) {
  let text = name;
  for (let start = 1; context.measureText(text).width > maxWidth && start < name.length; start++)
    text = `…${name.slice(start)}`;
  return text;
}

/** Draws the spans, and returns the set of kinds that were drawn. */
function drawSpans({ context, row, x }, rows, colors) {
  const drawnKinds = new Set();
  rows.forEach((spans, index) => {
    const drawSpan = ({ kind, from, to }, height = TIMELINE.bar, minWidth = 0.5) => {
      const length = x(to) - x(from);
      const width = Math.max(minWidth, length > 3 ? length - 1 : length);
      context.fillStyle = colors.get(kind);
      context.fillRect(x(from), row * (index + 0.5) - height / 2, width, height);
      drawnKinds.add(kind);
    };
    const jobs = spans.filter(({ kind }) => !kind.isAbsence);
    const absences = spans.filter(({ kind, from, to }) => kind.isAbsence && x(to) - x(from) >= 0.2);
    for (const span of [...jobs, ...absences]) drawSpan(span);
    for (const job of jobs) {
      // A disconnected device may still hold a job, which is drawn as a thin line through the absence.
      const overlapsAbsence = job.kind !== PRUNED && absences.some(({ from, to }) => from < job.to && job.from < to);
      if (overlapsAbsence) drawSpan(job, TIMELINE.thinBar);
      // A rejected job gets a minimum width, so that it stays visible among dense jobs.
      if (job.kind === REJECTED) drawSpan(job, TIMELINE.bar, 2);
    }
  });
  return drawnKinds;
}

function describeSpan({ kind, from, to, reason, staleness }) {
  return [
    createElement("span", `key ${kind.color}`, reason ? `${kind.name}: ${reason}` : kind.name),
    `from ${formatDuration(from)}, for ${formatDuration(to - from)}`,
    ...(staleness == null ? [] : [`${formatQuantity(staleness, "version")} behind`]),
  ];
}
