"""Reads the JSON that a page holds for its script."""

import json
import re


def read_page_data(path):
    """Return the content of each JSON script element, in order."""
    pattern = r'<script[^>]* type="application/json">(.*?)</script>'
    return [json.loads(text) for text in re.findall(pattern, path.read_text(encoding="utf-8"), re.DOTALL)]
