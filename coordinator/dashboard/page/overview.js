// The header, and the row of statistic tiles below it.

const STOP_REASON_LABELS = {
  accuracy: "Ended: target reached",
  versions: "Ended: last version",
  seconds: "Ended: time up",
  steps: "Ended: last step",
  budget: "Ended: privacy budget spent",
  interrupted: "Ended: interrupted",
};
const RUN_KIND_LABELS = { fleet: "real fleet", emulated: "emulated fleet", simulated: "simulated fleet, virtual time" };
const MISSING_STATES = ["absent", "departed", "unavailable"];

function showStatus(color, text, notice = "") {
  query("#status").className = `status ${color}`;
  updateChildren(query("#status"), text);
  updateChildren(query("#notice"), notice);
  query("#notice").hidden = !notice;
}

function showRunStatus({ run }, isLive) {
  if (run.failure) showStatus("amber", "Ended: failed", run.failure);
  else if (run.stopped_by === "interrupted" && !run.running) showStatus("grey", STOP_REASON_LABELS.interrupted);
  else if (!run.running) showStatus("blue", STOP_REASON_LABELS[run.stopped_by] ?? "Ended");
  else if (run.paused) showStatus("amber", "Paused");
  else if (run.waiting) showStatus("amber", "Waiting", `Waiting: ${run.waiting}.`);
  else if (isLive) showStatus("teal", "Live");
  else showStatus("grey", "Written during the run");
}

function countDevices({ states }) {
  return Object.values(states).reduce((sum, stateCount) => sum + stateCount, 0);
}

function drawOverview(snapshot) {
  const { run, states, held_out: heldOut } = snapshot;
  document.title = `${snapshot.project}, run ${run.run} · Covey`;
  updateChildren(query("#project"), snapshot.project);
  updateChildren(
    query("#about"),
    `Run ${run.run} · ${RUN_KIND_LABELS[run.kind]} · method ${run.method}${run.masked ? ", masked" : ""}`,
  );

  const missing = MISSING_STATES.filter((state) => states[state]);
  const totalCount = countDevices(snapshot);
  const present = missing.reduce((remaining, state) => remaining - states[state], totalCount);
  const problems = missing.map((state) => `${formatCount(states[state])} ${state}`);
  if (snapshot.discounted) problems.push(`${formatCount(snapshot.discounted)} discounted`);
  const source = snapshot.has_test_set ? "on the test set" : "on held-out samples";
  const isPersonal = Boolean(heldOut?.personal);
  const tiles = [
    run.accuracy != null && (snapshot.has_test_set || !isPersonal) && ["Accuracy", formatPercent(run.accuracy), source],
    ...(isPersonal ? getPersonalTiles(heldOut, run.own_models) : []),
    [
      "Loss",
      formatMetric(run.loss),
      run.loss == null ? "no score" : `version ${formatCount(run.served_version)} is served`,
    ],
    getRobustTile(run),
    isPersonal ? getPersonalWorstTenthTile(heldOut, run.own_models) : getWorstTenthTile(heldOut),
    run.forgetting >= snapshot.notable_forgetting && [
      "Forgetting",
      (100 * run.forgetting).toFixed(1),
      "points of recall",
    ],
    run.budget != null && [
      "Epsilon",
      formatMetric(run.epsilon),
      `of ${run.budget}, at delta ${run.delta.toExponential()}`,
    ],
    [
      "Devices",
      `${formatCount(present)} of ${formatCount(totalCount)}`,
      problems.join(", ") || (totalCount ? "none missing" : "none has joined"),
    ],
    ["Updates", formatCount(run.updates), `${run.refused ? formatCount(run.refused) : "none"} refused`],
    ["Time", formatDuration(run.seconds), formatQuantity(run.versions, "version")],
    ["Traffic", formatBytes(run.bytes_up + run.bytes_down), `${formatBytes(run.bytes_up)} of it up`],
  ];
  const createTile = ([name, value, detail]) =>
    createElement(
      "div",
      "tile",
      createElement("dt", "", name),
      createElement("dd", "value", value),
      createElement("dd", "detail", detail),
    );
  updateChildren(query("#tiles"), ...tiles.filter(Boolean).map(createTile));
}

/** Returns null unless the robust metric differs from the weighted one at the displayed precision. */
function getRobustTile({ accuracy, loss, robust }) {
  const detail = "with each device's weight limited";
  if (!robust) return null;
  if (robust.accuracy != null && formatPercent(robust.accuracy) !== formatPercent(accuracy)) {
    return ["Robust accuracy", formatPercent(robust.accuracy), detail];
  }
  return formatMetric(robust.loss) === formatMetric(loss) ? null : ["Robust loss", formatMetric(robust.loss), detail];
}

function getPersonalTiles(pooled, hasDeviceModels) {
  const { personal } = pooled;
  const isClassifier = personal.accuracy != null;
  const formatScore = (score) => (isClassifier ? formatPercent(score.accuracy) : formatMetric(score.loss));
  const suffix = isClassifier ? "" : " loss";
  return [
    [
      `Personal${suffix}`,
      formatScore(personal),
      `served by ${formatCount(personal.serving)} of ${formatCount(pooled.devices)}`,
    ],
    !hasDeviceModels && [`Global${suffix}`, formatScore(pooled), "on held-out samples"],
  ];
}

function getPersonalWorstTenthTile(pooled, hasDeviceModels) {
  const [personalTile, globalTile] = [pooled.personal, pooled].map(getWorstTenthTile);
  return (
    personalTile && [
      personalTile[0],
      personalTile[1],
      hasDeviceModels || !globalTile ? "of personal models" : `personal; global ${globalTile[1]}`,
    ]
  );
}

function getWorstTenthTile(pooled) {
  if (pooled?.worst_tenth != null) {
    return ["Worst tenth", formatPercent(pooled.worst_tenth), `all devices: ${formatPercent(pooled.accuracy)}`];
  }
  if (pooled?.worst_tenth_loss != null) {
    return ["Worst tenth's loss", formatMetric(pooled.worst_tenth_loss), `all devices: ${formatMetric(pooled.loss)}`];
  }
  return null;
}
