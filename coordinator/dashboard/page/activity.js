// Charts how many devices were working and absent over time, for a fleet too large for one timeline row per device.

const ACTIVITY_BIN_COUNT = 120;

function drawActivityChart(devices, snapshot) {
  const binSeconds = (snapshot.run.seconds || 1) / ACTIVITY_BIN_COUNT;
  const working = Array(ACTIVITY_BIN_COUNT).fill(0);
  const absent = Array(ACTIVITY_BIN_COUNT).fill(0);
  for (const { kind, from, to } of devices.flatMap((device) => getSpans(device, snapshot))) {
    if (kind === PRUNED) continue;
    const means = kind.isAbsence ? absent : working;
    for (let index = Math.floor(from / binSeconds); index < ACTIVITY_BIN_COUNT && index * binSeconds < to; index++) {
      means[index] += Math.min(to / binSeconds, index + 1) - Math.max(from / binSeconds, index);
    }
  }
  const getPoints = (means, retainedFrom) =>
    means
      .map((mean, index) => [(index + 0.5) * binSeconds, mean])
      .filter(([seconds]) => seconds - binSeconds / 2 >= retainedFrom);
  const series = [
    { name: "devices with a job", color: "blue", points: getPoints(working, snapshot.jobs_kept_from), filled: true },
    { name: "devices missing", color: "amber", points: getPoints(absent, snapshot.absences_kept_from) },
  ].filter(({ points }) => points.length);
  const scale = { seconds: snapshot.run.seconds, format: (mean) => formatCount(Math.round(mean)), minStep: 5 };
  if (series.length)
    drawLineChart(query("#timeline .activity"), "Working and absent devices over time", series, scale);
  else updateChildren(query("#timeline .activity"));
}
