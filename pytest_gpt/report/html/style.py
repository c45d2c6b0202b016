"""The page's styles. Blue and orange stay apart for colour-blind readers, and neither carries a fact alone."""

CSS = """
:root {
  color-scheme: light dark;
  --page: #f3f4f6; --card: #fff; --ink: #181c22; --quiet: #565e6a; --rule: #dcdfe4;
  --good: #0a5fb4; --bad: #b03a00; --doubt: #735800; --gain: 30 125 225; --loss: 235 110 20;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #101318; --card: #1a1e25; --ink: #eceef2; --quiet: #a4acb9; --rule: #343a45;
    --good: #74b6ff; --bad: #ff9a62; --doubt: #e6c75a;
  }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif; }
main { max-width: 1120px; margin: auto; padding: 16px; }
header { display: flex; flex-wrap: wrap; gap: 0 16px; align-items: baseline; }
section { margin: 12px 0; padding: 14px 18px; background: var(--card); border: 1px solid var(--rule);
  border-radius: 8px; }
h1 { margin: 0; font-size: 22px; }
h2 { margin: 0; font-size: 17px; }
h3, summary { margin: 10px 0 4px; font-size: 14px; font-weight: 700; }
h2, p, dd, a, figcaption, td:last-child { overflow-wrap: anywhere; }
summary { cursor: pointer; }
p { margin: 4px 0; }
a { color: inherit; }
code, pre { font: 12.5px/1.45 ui-monospace, monospace; }
pre { margin: 10px 0; padding: 8px 12px; background: var(--page); white-space: pre-wrap; overflow-wrap: anywhere; }
code span, td strong { display: inline-block; }
td summary { margin: 0; font-weight: 400; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px; margin: 8px 0; }
dd, figure { margin: 0; }
dt, th, figcaption, .quiet { color: var(--quiet); }
figcaption { font-size: 13px; }
.why { border-left: 3px solid var(--ink); }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 14px 4px 0; text-align: left; vertical-align: top; }
th { font-weight: 500; }
td { border-top: 1px solid var(--rule); }
td:last-child, td:has(a) { min-width: 11em; }
.number { text-align: right; white-space: nowrap; }
.badge { font-weight: 700; white-space: nowrap; color: var(--doubt); }
.badge.passed { color: var(--good); }
.badge.failed { color: var(--bad); }
.badge.not-checked { color: var(--quiet); }
.caveat .badge { white-space: normal; }
.bar { display: inline-block; width: 70px; height: 9px; border: 1px solid var(--quiet); }
.bar span { display: block; height: 100%; background: var(--good); }
.length { width: 160px; height: 10px; margin-top: 4px; border-left: 1px solid var(--quiet); }
.length div { height: 100%; background: var(--good); print-color-adjust: exact; }
.length.bad div { background: var(--bad); }
.length.pinned { height: 4px; margin-top: 1px; }
.length.pinned div { background: var(--quiet); }
.explanation td:first-child { width: 174px; }
.explanation .number { width: 7em; }
#changes td:not(:last-child) { white-space: nowrap; }
.columns { display: flex; flex-wrap: wrap; gap: 0 28px; }
.columns > * { flex: 2 1 320px; min-width: 0; }
.columns > figure { flex: 3 1 480px; }
figure > svg { display: block; width: 100%; overflow: visible; }
.interval > svg { max-width: 460px; }
.legend, .legend span { display: flex; flex-wrap: wrap; align-items: center; gap: 0 4px; margin-right: 10px; }
.legend svg { width: 22px; height: 22px; }
svg text { font-size: 12px; fill: var(--quiet); }
svg .strong { font-weight: 700; fill: var(--ink); stroke: var(--card); stroke-width: 3; paint-order: stroke; }
svg .grid { stroke: var(--rule); }
svg .level { stroke: var(--quiet); }
svg .limit { stroke: var(--bad); stroke-width: 1.5; stroke-dasharray: 6 4; }
svg .beyond { fill: rgb(var(--loss) / 0.08); }
svg .span { stroke: var(--ink); stroke-width: 3; }
svg .cap { stroke: var(--ink); stroke-width: 1.5; }
svg .estimate { fill: var(--card); stroke: var(--ink); stroke-width: 2; }
.mark { fill: none; stroke: var(--ink); stroke-width: 1.8; }
.mark.ok { fill: var(--good); stroke: var(--card); stroke-width: 1; }
.mark.inaccurate { stroke: var(--bad); stroke-width: 2; }
.mark.pin { stroke-width: 1.2; stroke-dasharray: 4 2; }
.heat { width: auto; margin: 8px 0; }
.heat th { padding: 2px 8px; text-align: center; white-space: nowrap; }
.heat tbody th { padding-left: 0; text-align: left; vertical-align: middle; }
.heat td, .heat td:last-child { min-width: 6em; padding: 1px; border: 0; text-align: center; }
.cell { padding: 4px 6px; border: 2px solid transparent; white-space: nowrap; print-color-adjust: exact; }
.cell.gain { background: rgb(var(--gain) / var(--depth)); }
.cell.loss { background: rgb(var(--loss) / var(--depth)); }
.cell.slower { border-color: var(--ink); font-weight: 700; }
@media (forced-colors: active) {
  :root { --card: Canvas; --ink: CanvasText; --quiet: CanvasText; --good: CanvasText; --bad: CanvasText; }
  .cell:not(.slower) { border: 0; }
  .bar span, .length div { forced-color-adjust: none; }
}
"""
