"""Score llmmem on measurements from real GPUs, and write the table in docs/accuracy.md.

python3 dev python benchmarks/accuracy.py --data ../shared            every set
python3 dev python benchmarks/accuracy.py --data ../shared fms xmem   only these
"""

import argparse
import gc
import re
import statistics
from collections import Counter, defaultdict
from pathlib import Path

from published import fms, formulas, llama_cpp, nanotron, one_gpu, serving
from published.scoring import Data, Row

PAGE = Path(__file__).resolve().parents[1] / "docs" / "accuracy.md"
SETS = {
    function.__name__: function
    for function in (
        fms.fms,
        one_gpu.sdpa_tables,
        one_gpu.xmem,
        one_gpu.gpumemnet,
        serving.qwen,
        serving.vllm,
        llama_cpp.llama_cpp,
        nanotron.nanotron,
        formulas.formulas,
    )
}


def describe(row: Row) -> str:
    if row.left_out:
        return f"{row.set}: {row.case}: left out, {row.left_out}"
    figures = f"{row.estimated:,.0f} for {row.measured:,.0f}, {row.error:+.2%}" if row.error is not None else ""
    return f"{row.set}: {row.case}: {figures if row.ran else 'ran out of memory'}; {row.verdict}"


def table(rows: list[Row]) -> str:
    by_set = defaultdict(list)
    for row in rows:
        by_set[row.set].append(row)
    lines = [
        '| Set | Rows | Median | Mean | Worst | False "fits" | False "oom" | Left out |',
        "|---|" + "--:|" * 6 + "---|",
    ]
    for name, members in by_set.items():
        scored = [row for row in members if not row.left_out]
        errors = [row.error for row in scored if row.error is not None]
        sizes = [abs(error) for error in errors]
        figures = (
            [f"{statistics.median(sizes):.2%}", f"{statistics.mean(sizes):.2%}", f"{max(errors, key=abs):+.2%}"]
            if errors
            else [""] * 3
        )
        failed = [row for row in scored if not row.ran]
        false_fits = f"{sum(row.verdict == 'fits' for row in failed)} of {len(failed)}" if failed else ""
        judged = [row for row in scored if row.ran and row.verdict]
        false_oom = f"{sum(row.verdict == 'oom' for row in judged)} of {len(judged)}" if judged else ""
        reasons = Counter(row.left_out for row in members if row.left_out)
        left_out = "; ".join(f"{count}: {reason}" for reason, count in reasons.items())
        lines.append("| " + " | ".join([name, str(len(scored)), *figures, false_fits, false_oom, left_out]) + " |")
    return "\n".join(lines)


def update_page(scores: str) -> None:
    """Replace the lines of the sets that were scored, and keep the others."""
    page = PAGE.read_text()
    old = re.search(r"\| Set \|.*?(?=\n\n)", page, re.DOTALL)[0]
    lines = {line.split("|")[1]: line for line in [*old.splitlines(), *scores.splitlines()]}
    PAGE.write_text(page.replace(old, "\n".join(lines.values())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds measurements/ and configs/")
    parser.add_argument("sets", nargs="*", help=", ".join(SETS))
    arguments = parser.parse_args()
    gc.set_threshold(100_000)
    rows = []
    for name in arguments.sets or SETS:
        for row in SETS[name](Data(arguments.data)):
            print(describe(row), flush=True)
            rows.append(row)
    print(table(rows))
    update_page(table(rows))


if __name__ == "__main__":
    main()
