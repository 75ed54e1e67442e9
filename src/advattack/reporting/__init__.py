"""The document model of reports, its renderers and statistics. It knows no family."""
