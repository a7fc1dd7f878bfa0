"""Prints a Markdown table row by row, so that a long benchmark shows its results as they come."""


def print_header(*headings):
    print_row(*headings)
    print("|---" * len(headings) + "|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
