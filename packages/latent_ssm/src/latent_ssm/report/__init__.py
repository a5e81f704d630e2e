"""Show a run and its evaluation to people. `page.write_report` writes the HTML report."""
