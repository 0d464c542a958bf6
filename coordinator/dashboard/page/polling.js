// Long-polls a live run. The server holds each request for `wait` seconds, or responds at once when the run ends.

const WAIT_S = { visible: 1, hidden: 15 };
const REQUEST_TIMEOUT_MS = 25000;
const RETRY_DELAY_MS = 2000;
const TABLES = ["metrics", "devices", "jobs", "absences", "refusals", "temperatures", "traffic"];

function buildUrl(path, parameters = {}) {
  const token = new URLSearchParams(location.search).get("token");
  const queryString = String(new URLSearchParams(token ? { ...parameters, token } : parameters));
  return queryString ? `${path}?${queryString}` : path;
}

function showLinks() {
  const createLink = (text, path) => Object.assign(createElement("a", "", text), { href: buildUrl(path) });
  const tables = TABLES.map((table) => createLink(`${table}.csv`, `${table}.csv`));
  updateChildren(query("#links"), ...tables, createLink("Prometheus", "metrics"));
}

async function pollSnapshots(onSnapshot) {
  let request = null;
  let lastSnapshot = null;
  let lastSnapshotTime = null;
  let wait = 0;
  document.addEventListener("visibilitychange", () => document.hidden || request.abort("visible"));
  for (;;) {
    request = new AbortController();
    const timer = setTimeout(() => request.abort("timeout"), REQUEST_TIMEOUT_MS);
    let status = null;
    try {
      const response = await fetch(buildUrl("run.json", { wait }), { signal: request.signal });
      if (response.ok) {
        lastSnapshot = await response.json();
        lastSnapshotTime = new Date();
      }
      status = response.status;
    } catch {
      // After a network error or an abort, `status` remains null.
    }
    clearTimeout(timer);
    wait = status === 200 ? WAIT_S[document.hidden ? "hidden" : "visible"] : 0;
    if (request.signal.reason === "visible") continue;
    // Rendering is deferred until the next request has started, and a rendering error does not end this loop.
    if (status === 200) setTimeout(onSnapshot, 0, lastSnapshot);
    else showConnectionError(status, lastSnapshot, lastSnapshotTime);
    // Polling continues after the run ends, so that an open page shows the next run.
    if (status !== 200 || !lastSnapshot.run.running)
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  }
}

function showConnectionError(status, lastSnapshot, lastSnapshotTime) {
  const ageNote = lastSnapshotTime ? ` This is the run as it was at ${lastSnapshotTime.toLocaleTimeString()}.` : "";
  updateChildren(query("#links"), "The command covey report writes this page, or its tables, to a file.");
  if (status === 401) showStatus("red", "Locked", `The token has changed. Open the link that Covey logs.${ageNote}`);
  else if (status)
    showStatus("amber", "Waiting", `The run cannot be read at present. The page keeps trying.${ageNote}`);
  else if (!lastSnapshot || lastSnapshot.run.running) {
    showStatus("red", "Coordinator gone", `The coordinator does not answer. The page keeps trying.${ageNote}`);
  }
}
