"""The look of the form. The answer's is in `llmmem.report.assets`."""

from llmmem.web.fields import COMMANDS

# Showing a tab's own settings takes no request: the script names the tab on the body.
_BY_TAB = "".join(f"body[data-form={name}] .setting:not(.for-{name}) {{ display: none; }}\n" for name in COMMANDS)

STYLE = (
    _BY_TAB
    + """
body:not([data-tab=plan]) .for-plan { display: none; }
.gradio-container { max-width: 1400px; width: 100%; margin: 0 auto; }
.gradio-container .app { padding: 12px clamp(10px, 2vw, 28px) !important; }
.gradio-container .html-container { padding: 0; }
#header h1 { display: inline; margin: 0 12px 0 0; font-size: 26px; }
#header p { display: inline; opacity: .75; }
#examples { gap: 6px; align-items: center; }
#examples::before { content: "Examples"; font-size: 13px; opacity: .75; }
#examples button { flex: 0 0 auto; width: auto; font-weight: 400; }
#tabs [role=tabpanel] { display: none !important; }
#tabs .tab-wrapper { margin-bottom: 0; padding-bottom: 0; }
#columns { gap: 24px; }
#form { gap: 6px; }
#common .form { display: grid; grid-template-columns: 1fr 1fr; }
#common .setting { min-width: 0 !important; }
#form input[role] { padding-right: 22px; }
#config textarea { font-family: ui-monospace, monospace; font-size: 12px; }
#status { scroll-margin: 12px; }
#status.working, #status.error { padding: 12px 16px; border-radius: 8px; margin-bottom: 12px; overflow-wrap: anywhere; }
#status.error { background: #e5484d22; border-left: 6px solid #e5484d; font-size: 16px; }
#status.working { background: linear-gradient(90deg, #8882 30%, #3b82f644 50%, #8882 70%) 0 0 / 200% 100%;
  animation: working 1.5s linear infinite; }
@keyframes working { to { background-position: -200% 0; } }
#result.stale { opacity: .4; }
#result .welcome { padding: 48px 24px; text-align: center; opacity: .8; }
#limits p { font-size: 12px; opacity: .7; text-align: center; }
@media (prefers-reduced-motion: reduce) { #status.working { animation: none; } }
@media (max-width: 520px) { #tabs button { padding: 0 4px; font-size: 12px; } }
"""
)
