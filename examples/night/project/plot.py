"""Draw a day's decay of Tc-99m to decay.svg."""

from pathlib import Path

from decay import remaining

points = " ".join(f"{50 + 14 * h},{170 - 150 * remaining('Tc-99m', h):.1f}" for h in range(25))
Path("decay.svg").write_text(f"""\
<svg xmlns="http://www.w3.org/2000/svg" width="410" height="200" font-family="sans-serif">
<path d="M50 15V170H395" fill="none" stroke="gray"/>
<polyline points="{points}" fill="none" stroke="steelblue" stroke-width="2"/>
<text x="2" y="25">100%</text><text x="36" y="188">0</text><text x="365" y="188">24 h</text>
</svg>
""")
