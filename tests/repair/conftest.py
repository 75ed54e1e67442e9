from repair_fixtures import base_overrides, image_directory, skip_tracing_and_reports, weights  # noqa: F401
