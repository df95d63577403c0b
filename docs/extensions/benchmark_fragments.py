"""Join docs/benchmarks/*.md into one page, while links to them still work for readers of the repository."""

import re
from pathlib import Path

PAGE = "benchmarks"
LISTED = re.compile(r"^- \[.*\]\(benchmarks/(\w+)\.md\)\n", re.MULTILINE)
LINK = re.compile(r"\]\((?:\.\./)?benchmarks/(\w+)\.md\)")


def format_include(name):
    options = ":relative-images:\n:relative-docs: ..\n"
    return f"\n(benchmark-{name})=\n```{{include}} benchmarks/{name}.md\n{options}```\n"


def rewrite_source(app, docname, source):
    if docname == PAGE:
        listed = LISTED.findall(source[0])
        others = sorted({path.stem for path in Path(app.srcdir, PAGE).glob("*.md")} - set(listed))
        source[0] = LISTED.sub("", source[0]) + "".join(map(format_include, others + listed))
    source[0] = LINK.sub(r"](#benchmark-\1)", source[0])


def setup(app):
    app.connect("source-read", rewrite_source)
    app.connect("env-get-outdated", lambda *_: [PAGE])  # a new fragment changes no file that Sphinx knows
    return {"parallel_read_safe": True}
