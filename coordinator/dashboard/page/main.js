// Entry point. Renders the embedded snapshot if there is one, and otherwise polls the server.

const embeddedSnapshot = JSON.parse(query("#snapshot").textContent);
let currentSnapshot = null;

// A card that may be hidden is drawn before its neighbours, whose width depends on it.
const DRAW_FUNCTIONS = [
  drawOverview,
  drawLearning,
  drawTimeline,
  drawShares,
  drawStaleness,
  drawTraffic,
  drawClasses,
  drawTemperature,
  drawRejections,
  drawDevices,
];

function drawAll() {
  if (currentSnapshot) for (const draw of DRAW_FUNCTIONS) draw(currentSnapshot);
}

function showSnapshot(snapshot) {
  currentSnapshot = snapshot;
  query("#run").hidden = false;
  showRunStatus(snapshot, !embeddedSnapshot);
  if (!embeddedSnapshot) showLinks();
  drawAll();
}

function redrawOnResize() {
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    requestAnimationFrame(drawAll);
  }).observe(document.body);
}

installTooltipDismissal();
setUpDeviceTable(() => drawDevices(currentSnapshot));
query("#timeline input").oninput = query("#timeline select").onchange = () => drawTimeline(currentSnapshot);
redrawOnResize();
matchMedia("(prefers-color-scheme: dark)").onchange = drawAll;
if (embeddedSnapshot) showSnapshot(embeddedSnapshot);
else pollSnapshots(showSnapshot);
