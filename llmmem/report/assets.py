"""The style and script that the web page and `--html` share."""

PAGE_STYLE = """
:root { color-scheme: light dark; }
body { font-family: system-ui, sans-serif; max-width: 60rem; margin: 1.5rem auto; padding: 0 1rem; }
"""

# Tints are translucent and text inherits its colour, so that one sheet serves light and dark.
STYLE = """
.report { font-size: 14px; line-height: 1.45; overflow-wrap: anywhere; }
.report h2.heading { font-size: 20px; font-weight: 600; margin: 0 0 12px; }
.report h2 small { font-size: 14px; font-weight: 400; }
.report summary { cursor: pointer; font-weight: 600; }
.report h3 { font-size: 15px; font-weight: 600; margin: 16px 0 4px; }
.report p { margin: 6px 0; }
.report .note { opacity: .75; }
.report ul { list-style: disc outside; margin: 4px 0; padding-left: 20px; }
.report .verdict { --tone: 139 147 161; background: rgb(var(--tone) / .13); padding: 12px 18px; border-radius: 8px;
  border-left: 6px solid rgb(var(--tone)); }
.report .fits { --tone: 22 163 74; }
.report .tight, .report .unknown { --tone: 217 140 6; }
.report .oom { --tone: 229 72 77; }
.report .verdict h2 { font-size: clamp(22px, 3vw, 32px); font-weight: 700; line-height: 1.2; margin: 0; }
.report .verdict .figures { font-size: 18px; margin: 2px 0 8px; }
.report .gauge { height: 10px; border-radius: 5px; background: #8884; overflow: hidden; margin-bottom: 6px; }
.report .gauge div { height: 100%; background: rgb(var(--tone)); }
.report .scrolls { overflow-x: auto; margin: 12px 0; }
.report table, .report tr { border: 0; border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0; }
.report th, .report td { border: 0; border-bottom: 1px solid #8883; padding: 3px 16px 3px 0; text-align: left;
  white-space: nowrap; }
.report th { font-weight: 600; }
.report .figure { text-align: right; }
.report .facts td { border: 0; vertical-align: top; }
.report .facts td:last-child { white-space: pre-wrap; }
.report pre { background: #8882; padding: 10px; border-radius: 6px; white-space: pre-wrap; margin: 4px 0; }
.report .command { user-select: all; }
.report a.download { display: inline-block; border: 1px solid #8888; border-radius: 6px; padding: 6px 14px;
  margin-top: 6px; color: inherit; text-decoration: none; }
"""

SCRIPT = """
function drawPlots(root) {
  for (const box of root.querySelectorAll(".plot[data-figure]")) {
    const { data, layout } = JSON.parse(box.dataset.figure);
    const style = getComputedStyle(box);
    const axis = { automargin: true, fixedrange: true, gridcolor: "#8883", zerolinecolor: "#8886" };
    box.style.height = `${layout.height}px`;
    Plotly.react(box, data, {
      ...layout,
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { color: style.color, family: style.fontFamily, size: 12 },
      hoverlabel: { bgcolor: "#1f2937", bordercolor: "#1f2937", font: { color: "#fff" }, namelength: -1 },
      legend: { orientation: "h", traceorder: "normal", yref: "container", y: 0, yanchor: "bottom", x: 0 },
      margin: { l: 4, r: 4, t: 4, b: 4, ...layout.margin },
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    }, { responsive: true, displayModeBar: false });
  }
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => setTimeout(drawPlots, 100, document));
"""
