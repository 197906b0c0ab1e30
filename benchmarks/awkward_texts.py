"""Texts on which tokenizers tend to disagree."""

# ruff: noqa: RUF001
TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "zebra crossing, a zebra",
    " leading space, two  spaces,   three, and a run                   that is long ",
    "tabs\tand\t\tmore \t\n\n\nlines \r\n\r\n  \n   indented\n",
    "I'm sure they'RE here, it's Bob'S, we'll've 'quoted' don’t",
    "1 22 333 4444 1234567 3.14159 1,000,000 x86_64 2024-02-29 ½ ٣٤٥ ²",
    "camelCaseName HTTPServer snake_case ÉcoleNormale iPhone",
    "def f(x):\n    return x**2 + a[i]->b; // c/d\n/\n}}\n\n$5 <=> ^~|`",
    '!!!!!! ... ?! -- (a) [b] {c} "d" \\n @e #f',
    "Привет, мир! Γειά σου. naïve cafe\u0301 Straße",
    "你好，世界。日本語のテキスト 한국어 नमस्ते दुनिया สวัสดี مرحبا",
    "🙂 👨\u200d👩\u200d👧 🇫🇷 ✅x \u00a0no-break\u2003em\u200bzero \ufeff \x01\x7f ▁under",
]
