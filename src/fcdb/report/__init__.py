"""The HTML report: its page, charts and exports. Each experiment's study supplies the sections."""
