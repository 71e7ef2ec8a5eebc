"""MkDocs hooks that bring the README and the examples into the site.

The pages link to them as they lie in the repository, which is outside the folder that MkDocs reads.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    """Add the README as the home page, and a page for each file in examples/."""
    readme = (ROOT / "README.md").read_text("utf-8")
    home = readme.replace("](docs/", "](").replace("](examples/", "](../examples/")
    files.append(File.generated(config, "index.md", content=home))
    for path in (ROOT / "examples").rglob("*"):
        if path.suffix in (".py", ".toml"):
            name = path.relative_to(ROOT).as_posix()
            page = f"# `{name}`\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
            files.append(File.generated(config, f"{name}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    """Point each link to an example at that example's page."""
    return re.sub(r"\]\(\.\./(examples/[^)#]+)\)", r"](\1.md)", markdown)
