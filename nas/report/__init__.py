"""The dashboard's pages, and the same views as one HTML file."""

from nas.report.pages import assets, dashboard_html, report_html

__all__ = ["assets", "dashboard_html", "report_html"]
