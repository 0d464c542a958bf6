// The page's single tooltip, for mouse and touch input.

/** Shows a tooltip over `target`. `describe` takes a point within it, and returns the lines, or nothing to hide it. */
function attachTooltip(target, describe) {
  const tooltip = query("#tooltip");
  target.onpointermove = target.onpointerdown = (event) => {
    const box = target.getBoundingClientRect();
    const lines = describe(event.clientX - box.left, event.clientY - box.top);
    tooltip.hidden = !lines;
    if (!lines) return;
    tooltip.replaceChildren(...lines.map((line) => createElement("p", "", line)));
    const rightmost = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
    const above = event.clientY - tooltip.offsetHeight - 14;
    tooltip.style.left = `${Math.max(8, Math.min(event.clientX + 12, rightmost))}px`;
    tooltip.style.top = `${above < 0 ? event.clientY + 20 : above}px`;
  };
}

function installTooltipDismissal() {
  const hide = () => (query("#tooltip").hidden = true);
  // These capturing listeners run before a chart's handler, which shows the tooltip again.
  for (const type of ["pointermove", "pointerdown", "scroll"]) addEventListener(type, hide, { capture: true });
}
