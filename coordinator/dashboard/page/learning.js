// Model quality: accuracy, loss and forgetting over time, and recall by class.

const MAX_CLASS_ROW_COUNT = 10;

function drawLearning(snapshot) {
  const { run, scores, target_accuracy: target } = snapshot;
  const getPoints = (name) =>
    scores.filter((score) => score[name] != null).map((score) => [score.seconds, score[name]]);
  const buildCurves = (...definitions) =>
    definitions
      .filter(Boolean)
      .map(([field, name, color, style]) => ({ name, color, points: getPoints(field), ...style }))
      .filter((curve) => curve.points.length);
  const isPersonal = Boolean(snapshot.held_out?.personal);
  const name = snapshot.has_test_set ? `${isPersonal ? "global, " : ""}test set` : "all devices";
  const heldOut = snapshot.has_test_set ? ", held out" : "";
  let note = snapshot.has_test_set ? "On the coordinator's test set" : "On the samples that devices hold out, pooled";
  if (isPersonal && snapshot.has_test_set) note += ", and on the samples that devices hold out";

  // Without a test set, the main metric of a personalised run duplicates the better of its other two curves.
  const hasMainCurve = snapshot.has_test_set || !isPersonal;
  const accuracy = buildCurves(
    hasMainCurve && ["accuracy", name, "blue", { filled: true }],
    isPersonal && ["personal_accuracy", `personal${heldOut}`, "teal", { filled: !hasMainCurve }],
    isPersonal && ["held_out_accuracy", `global${heldOut}`, snapshot.has_test_set ? "violet" : "blue"],
    isPersonal && ["personal_worst_tenth", "worst tenth, personal", "amber"],
    !isPersonal && ["worst_tenth", "worst tenth of devices", "amber"],
  );
  const loss = buildCurves(
    hasMainCurve && ["loss", name, isPersonal ? "blue" : "violet", { filled: true }],
    isPersonal && ["personal_loss", `personal${heldOut}`, "teal", { filled: !hasMainCurve }],
    isPersonal && ["held_out_loss", `global${heldOut}`, snapshot.has_test_set ? "violet" : "blue"],
  );
  const hasForgetting = scores.some((score) => score.forgetting >= snapshot.notable_forgetting);

  // Visibility is set first, because it changes the widths at which the charts are drawn.
  query("#accuracy").hidden = !accuracy.length;
  query("#forgetting").hidden = !hasForgetting;
  if (accuracy.length) {
    const targetLine = target && {
      name: "target",
      color: "grey",
      points: [
        [0, target],
        [run.seconds, target],
      ],
      dashed: true,
    };
    const scale = {
      seconds: run.seconds,
      format: formatShortPercent,
      formatTooltip: formatPercent,
      includedValues: [0, 1],
    };
    drawLineChart(updateCard("accuracy", note), "Accuracy over time", [...accuracy, targetLine].filter(Boolean), scale);
  }
  if (hasForgetting) {
    const body = updateCard("forgetting", "Points of recall lost, as the mean over classes");
    const scale = {
      seconds: run.seconds,
      format: (ratio) => formatNumber(100 * ratio),
      formatTooltip: formatPercentagePoints,
    };
    drawLineChart(
      body,
      "Forgetting over time",
      buildCurves(["forgetting", "global model", "red", { filled: true }]),
      scale,
    );
  }
  if (loss.length)
    drawLineChart(updateCard("loss", note), "Loss over time", loss, { seconds: run.seconds, format: formatNumber });
  else updateChildren(updateCard("loss", note), createEmptyMessage("No version has been scored."));
}

function drawClasses({ recalls, held_out: heldOut }) {
  const rows = recalls.filter(([, value]) => value != null).map(([name, value]) => ({ name, value }));
  query("#classes").hidden = !rows.length;
  const isTruncated = rows.length > MAX_CLASS_ROW_COUNT;
  const note = isTruncated
    ? `The worst ${MAX_CLASS_ROW_COUNT} of ${rows.length} classes`
    : "Fraction of each class predicted correctly";
  if (isTruncated) rows.sort((a, b) => a.value - b.value);
  const modelNote = heldOut?.personal ? ", by the global model" : "";
  updateChildren(updateCard("classes", note + modelNote), createBarList(rows.slice(0, MAX_CLASS_ROW_COUNT), "blue", 1));
}
