"""Writes the generated files."""

from dashboards.files import OUTPUT_DIRECTORY, render_files

for name, text in render_files().items():
    (OUTPUT_DIRECTORY / name).write_text(text, "utf-8", newline="\n")
