"""The dashboard's pages, and the same views as one HTML file."""

from nas.report.pages import REPORT_FILE, assets, dashboard_html, report_html

__all__ = ["REPORT_FILE", "assets", "dashboard_html", "report_html"]
