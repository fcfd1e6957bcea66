"""An MkDocs hook that turns LaTeX into MathML when the site is built, so that its pages load no outside script."""

import html
import re

from latex2mathml.converter import convert


def on_page_content(content, **_):
    def mathml(match):
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', mathml, content, flags=re.S)
