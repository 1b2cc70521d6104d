"""Text normalisation: numbers written out as they are read aloud, for training, scoring and synthesis alike.

wetext reads Chinese and Japanese. Other languages get CLDR's number words from unicode-rbnf, and its separators and
names of currencies, units and months from Babel. wetext's English is not used: it reads 1990s as seconds.

A wrong reading would be trained in, so a number whose reading is in doubt keeps its digits.
"""

import contextlib
import datetime
import functools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import regex

from tunebook.text.languages import base_language, detect_language

TAG = r"\[[^\[\]]{1,100}\]|<[^<>\s]{1,40}>"
_PROTECTED = regex.compile(rf"({TAG}|(?:https?://|www\.)[!-~]+|(?<![\w.+-])[a-zA-Z0-9_.+-]+@[a-zA-Z0-9.-]+|\n)")
_DIGIT = regex.compile(r"\d")
_WETEXT = {"zh": "zh", "yue": "zh", "ja": "ja"}
_WETEXT_MISREADS = {
    "zh": {r"(?<=第)2(?!\d)|(?<=月)2(?=[日号號])": "二", r"(?<![\d.:/~-])2(?=[点點次])": "两"},
    "ja": {"℃|°C": "度"},
}
_WRONG_RULES = "am", "bs", "ga", "lo", "lt", "ta", "zu"
"""In these, unicode-rbnf loses or garbles the words for tens or thousands, or mixes two scripts."""
_YEARS_IN_HUNDREDS = "af", "da", "de", "en", "fo", "is", "lb", "ne", "nl", "nn", "no", "sv"
_COUNTED = {"en": r" (?!(?:was|has|is|as|its|his|this)\b)[a-z]+[^\Wsu]s\b| people\b", "de": r" \p{Lu}\p{Ll}"}
"""What follows an amount, and seldom a year."""
_CURRENCIES = {"$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY", "₹": "INR", "₩": "KRW", "₽": "RUB", "₺": "TRY"}
_CURRENCIES |= {"US$": "USD"}
_NAMESAKES = {"USD": "CAD", "GBP": "EGP", "INR": "PKR", "KRW": "KPW", "RUB": "BYN", "MXN": "COP", "CAD": "USD"}
"""The word that two currencies' names share is the everyday one: dollars, not US dollars."""
_UNITS = {
    **{"%": "percent", "٪": "percent", "°C": "celsius", "°F": "fahrenheit", "km/h": "kilometer-per-hour"},
    **{"mph": "mile-per-hour", "km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram"},
    **{"mg": "milligram", "ml": "milliliter", "MB": "megabyte", "GB": "gigabyte"},
}

# What CLDR does not say.
_PERCENT = {"ar": "بالمئة", "ko": "퍼센트", "vi": "phần trăm"}
_CENTS = {"USD": ("cent", "cents"), "EUR": ("cent", "cents"), "GBP": ("penny", "pence")}
_CLOCK = {"de": ("Uhr", ""), "nl": ("uur", ""), "fr": ("heures", ""), "es": ("", "y"), "it": ("", "e"), "pt": ("", "e")}
_CLOCK |= {"hi": ("", "")}
"""The word after the hour, and that before the minutes."""
_CLOCK_MARKS = {"fr": r"\s?h\s?", "pt": "h", "de": r"\.(?=\d\d Uhr)", "en": r"\.(?=\d\d ?[ap]\.?m\b)"}
_IBERIAN = {r"(\d+)\.?º": "ordinal-masculine", r"(\d+)\.?ª": "ordinal-feminine"}
_FORMS = {
    "en": {r"(\d+)(?:st|nd|rd|th)\b": "ordinal", r"(?<=\b{month} )([12]?\d|3[01])\b(?![:,.]\d)": "ordinal"},
    "de": {
        r"(?<=\b(?i:am|im|vom|zum|zur|beim|dem|den|des) )(\d\d?)\.(?= \w)": "ordinal-n",
        r"(?<=\b[Dd]er )(\d\d?)\.(?= {month})": "ordinal",
        r"(\d\d?)\.(?= {month})": "ordinal-r",
        r"(1)(?= (?:Million|Milliarde|Stunde|Minute|Sekunde|Woche)\b)": "cardinal-feminine",
    },
    "fr": {
        r"(1)(?:er\b|(?= {month}))": "ordinal-masculine",
        r"(1)è?re\b": "ordinal-feminine",
        r"(\d+)(?:e|ème)\b": "ordinal-masculine",
    },
    "nl": {r"(\d+)(?:e|de|ste)\b": "ordinal"},
    **dict.fromkeys(("es", "it", "pt"), _IBERIAN),
    "ru": {
        r"(?<=\b[Вв] )(\d{4})(?= году\b)": "ordinal-masculine-locative",
        r"(\d{4})(?= года\b)|(\d\d?)(?= {month})": "ordinal-masculine-genitive",
        r"(\d{4})(?= год\b)": "ordinal-masculine",
    },
    "ko": {r"([1-9]\d?)(?= ?(?:개(?!월|국|년)|명|살|시|마리|권|잔))": "cardinal-native-attributive"},
}
"""The contexts that show a number's form, each with the name of its CLDR rules."""
_TYPED = r"\d+(?:[.,:/'’–-]\d+| \d{3}(?!\d)| \d/\d+)*"
"""Digits that belong together, as in a version, a score, or a date in an unknown order."""
_TELEPHONE = r"(?<=\+)\d[\d ()-]{6,}\d|(?<=\()\d{2,5}\) ?\d[\d -]{4,}\d|0\d{1,4}(?: \d{3,8})+"
_IN_DOUBT = {
    "en": r"\d\d? {month}\b|(?<=\bon )\d/|911\b|(?<=\b[Aa]n? )(?:[$€£]|[\d.,]+ ?(?:[kcm][mg]|ml|mph|[MG]B)\b)",
    "ru": r"\d{4}\sгг?\.|(?<=\b(?i:со?|до|от|из|к|об?|у|при|без|для|около|более|менее|свыше|после|между) )"
    r"(?!\d+ (?:года|{month}))",
    "th": r"\d\d?[.:]\d\d ?น\.",
}
"""How numbers start that the rules would misread: a $5 bill has no plural, and a preposition asks for a case."""


def as_spoken(text: str, language: str | None = None, expected: str | None = None) -> str:
    """Normalise a text in this language, or else in the one that it shows, with the `expected` one preferred."""
    return normalize(text, language or detect_language(text, expected)) if has_digits(text) else text


def normalize(text: str, language: str | None) -> str:
    """Write out the numbers of a text in a language such as de or pt-BR. Tags, pronunciation marks and addresses stay
    as typed. So does every number of a language with no rules, and a line on which a library fails."""
    if not language or not _DIGIT.search(text):
        return text
    code, parts = base_language(language), _PROTECTED.split(text)
    read = _wetext_reader(_WETEXT[code]) if code in _WETEXT else _reader(language)
    for index in range(0, len(parts), 2):
        if read and _DIGIT.search(parts[index]):
            with contextlib.suppress(Exception):  # wetext asserts, and unicode-rbnf raises several unrelated types
                parts[index] = read(parts[index])
    return "".join(parts)


def has_digits(text: str) -> bool:
    """Tell whether a text has digits outside its tags and addresses."""
    return bool(_DIGIT.search(text) and _DIGIT.search(_PROTECTED.sub("", text)))


def _ascii_digits(text: str) -> str:
    return _DIGIT.sub(lambda digit: str(int(digit[0])), text)


def _wetext_reader(code: str) -> Callable[[str], str]:
    import wetext

    def read(text: str) -> str:
        # It misreads a price with a thousands separator and a version, joins the numbers of a list, and strips.
        text = regex.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", _ascii_digits(text).replace("％", "%"))
        for typed, meant in _WETEXT_MISREADS[code].items():
            text = regex.sub(typed, meant, text)
        in_english = r"|\d+[A-Z](?![A-Za-z])" * (code == "ja")  # as 3D is said
        parts = regex.split(rf"(\s*(?:^|[，、。]|$|(?<![\d.])\d{{1,3}}(?:\.\d+){{2,}}{in_english})\s*)", text)
        parts[::2] = [wetext.normalize(part, lang=code) if _DIGIT.search(part) else part for part in parts[::2]]
        return "".join(parts)

    return read


@functools.cache
def _reader(language: str) -> Callable[[str], str] | None:
    from babel import Locale, localedata
    from unicode_rbnf import RbnfEngine

    names = language.replace("-", "_"), base_language(language)
    rules = next((name for name in names if name in RbnfEngine.get_supported_languages()), None)
    if rules is None or names[1] in _WRONG_RULES:
        return None
    return _Reader(RbnfEngine.for_language(rules), Locale.parse(next(filter(localedata.exists, names))))


class _Reader:
    """Reads the numbers of one language. At each place, the first of its patterns that fits decides."""

    def __init__(self, engine: Any, locale: Any) -> None:
        self.engine, self.locale, self.code = engine, locale, locale.language
        symbols = locale.number_symbols["latn"]
        self.currencies = _CURRENCIES | {
            sign: code
            for code, sign in locale.currency_symbols.items()
            if sign in _CURRENCIES or sign in ("R$", "Rp", "zł", "Kč", "₴", "₫", "₪")
        }
        group = "[\xa0\u202f٬'’" + (" " if symbols["group"].isspace() else symbols["group"]) + "]"
        whole = rf"(?P<whole>[1-9]\d{{0,2}}(?:(?:,\d\d)*{group}\d{{3}})+(?!\d)|\d+)"
        mark = r",(?!\d{3}(?!\d))" if symbols["decimal"] == "," else "[.٫]"  # 1,500 may be written the English way
        amount = rf"{whole}(?:{mark}(?P<fraction>\d+))?(?![.,:/'’]?\d| \d{{3}}(?!\d)| \d/\d)"
        number = rf"(?P<minus>(?<![^\s(])[-−])?{amount}"
        scales = {
            regex.sub(r"^0+\s*", "", form.pattern)
            for forms in locale.compact_decimal_formats["long"].values()
            for form in forms.values()
        }
        scales = {"lakh", "crore", *(word for word in scales if regex.fullmatch(r"[\p{L}\p{M}]+", word))}
        scale = rf"(?:\s(?P<scale>{_any_of(scales)})\b)?"
        sign, unit = f"(?P<sign>{_any_of(self.currencies)})", f"(?P<unit>{_any_of(_UNITS)})"
        month = f"(?:{_any_of(locale.months['format']['wide'].values())})"
        hour_word, is_english = _CLOCK.get(self.code, ("", ""))[0], self.code == "en"
        in_doubt = _IN_DOUBT.get(self.code, "(?!)").replace("{month}", month)
        rules: dict[str, Any] = {
            rf"{_TELEPHONE}|(?={in_doubt}){sign}?{_TYPED}": _as_typed,
            r"(?P<y>\d{4})-(?P<m>0[1-9]|1[0-2])-(?P<d>[0-3]\d)\b": self._date,
            r"(?P<d>[0-3]?\d)\.(?P<m>0?[1-9]|1[0-2])\.(?P<y>\d{4})\b": self._date,
            rf"(?P<h>[01]?\d|2[0-4])(?::|{_CLOCK_MARKS.get(self.code, ':')})(?P<m>[0-5]\d)(?!:?\d)"
            + (rf"(?: {hour_word}\b)?" if hour_word else ""): self._time,
            r"\d{3}-(?:\d{3}-\d{4}|(?!\d\d00)\d{4})\b|\d+(?:-\d+){3,}": lambda found: ", ".join(
                map(self._digits, found[0].split("-"))
            ),
            rf"{sign}\s?(?P<low>\d+)[-–][$€£]?(?=[1-9]){amount}{scale}" if is_english else "(?!)": self._price_range,
            rf"{sign}\s?{amount}(?:(?P<short>k|K|M|m|bn|B)\b)?{scale}": self._price,
            rf"{number}(?:,[-–])?{scale}\s?{sign}(?!\d)": self._price,
            rf"{number}\s?{unit}(?![A-Za-z/²³])": self._measure,
            rf"(?P<unit>%){number}": self._measure,
        }
        for pattern, form in _FORMS.get(self.code, {}).items():
            rules[pattern.replace("{month}", month)] = functools.partial(self._inflected, form)
        if is_english:
            rules[r"(\d0|1\d\d0|20\d0)'?s\b"] = lambda found: regex.sub("y$", "ie", self._year(int(found[1]))) + "s"
            rules[r"(?<![\w.])\.(\d+)"] = lambda found: f"point {self._digits(found[1])}"
            rules[r"([1-7])/([2348])\b(?!/)"] = self._fraction
            rules[r"(\d+)[-–](?=[1-9]\d*+(?![-–]\d))"] = lambda found: f"{self(found[1])} to "
        elif self.code == "fr":
            rules[r"(?P<h>[01]?\d|2[0-4])\s?h\b(?P<m>)"] = self._time
        elif "d." in locale.date_formats["long"].pattern or self.code in ("hu", "tr"):
            rules[r"\d\d?\.(?= \p{L})"] = _as_typed  # an ordinal, of unknown gender
        # An ending makes another word of the number, and other scripts' speakers say 3D in English.
        ending = r"\p{Ll}\p{Devanagari}" * (self.code not in ("en", "de")) + "A-Z" * (not regex.search("[a-z]", month))
        rules[rf"(?<!\p{{Sc}}){number}(?![-–]\d|-\p{{Cyrillic}}{{1,2}}\b|[½¼¾°\p{{Sc}}{ending}])"] = self._plain
        rules[_TYPED] = _as_typed
        self.rules = [(regex.compile(pattern), read) for pattern, read in rules.items()]
        self.starts = regex.compile(rf"\d|[-−%.](?=\d)|{sign}")

    def __call__(self, text: str) -> str:
        parts, done, plain = [], 0, _ascii_digits(text)
        for start in (found.start() for found in self.starts.finditer(plain)):
            matches = ((pattern.match(plain, start), read) for pattern, read in self.rules if start >= done)
            found, read = next((pair for pair in matches if pair[0]), (None, None))
            if found and read and not _DIGIT.search(words := read(found)):
                before, after = text[start - 1 : start], text[found.end() : found.end() + 1]
                # MP3 and 5G are two words each, but a suffix stays on its number, as in 1990er.
                is_word = after.isupper() or (self.code == "en" and after.isalpha())
                parts += [text[done:start], " " * (before.isupper() or before.islower()), words, " " * is_word]
                done = found.end()
            elif found:
                parts.append(text[done : found.end()])
                done = found.end()
        return "".join(parts) + text[done:]

    def _spell(self, number: int | str, form: str = "") -> str:
        """Spell a number by the rules of this form, or as in counting if the language lacks them."""
        names = [f"spellout-{form}"] if f"spellout-{form}" in self.engine.rulesets else None
        words = self.engine.format_number(number, ruleset_names=names).text.replace("\u200b", "")
        return words.removeprefix("одна ") if self.code == "ru" and words.startswith("одна тысяча") else words

    def _digits(self, digits: str) -> str:
        return " ".join(self._spell(int(digit)) for digit in digits)

    def _year(self, year: int) -> str:
        if self.code == "hi" and year < 2000:
            return f"{self._spell(year // 100)} सौ" + f" {self._spell(year % 100)}" * bool(year % 100)
        return self._spell(year, "numbering-year" if self.code in _YEARS_IN_HUNDREDS else "")

    @functools.cached_property
    def _point(self) -> str:
        """Find the word for the decimal mark. unicode-rbnf loses the digits after it in several languages."""
        words, seven = self._spell("7.7"), self._spell(7)
        if words.startswith(seven) and words.endswith(seven):
            return words[len(seven) : -len(seven)].strip()
        return "запятая" if self.code == "ru" else words.split()[1]

    def _amount(self, found: Any, form: str = "", with_fraction: bool = True) -> str:
        whole, fraction = int(regex.sub(r"\D", "", found["whole"])), found["fraction"] if with_fraction else None
        whole_words = self._spell(whole, "" if fraction else form)
        words = f"{whole_words} {self._point} {self._digits(fraction)}" if fraction else whole_words
        if found.groupdict().get("minus"):
            return self._spell(-7).replace(self._spell(7), words)
        return words

    def _plain(self, found: Any) -> str:
        if (digits := found[0]).isdigit():
            if (digits[0] == "0" and len(digits) > 1) or (len(digits) > 6 and not digits.endswith("000")):
                return self._digits(digits)  # a code or a telephone number
            is_counted = regex.match(_COUNTED.get(self.code, "(?!)"), found.string, pos=found.end())
            if 1100 <= int(digits) < 2100 and not is_counted:
                return self._year(int(digits))
            if 1700 < int(digits) < 2000:  # as in: In 1984 things changed
                return digits
        if regex.match(r" \p{L}", found.string, pos=found.end()):  # the next word may decide its gender
            forms = {self._amount(found, form) for form in ("", "cardinal-masculine", "cardinal-feminine")}
            return forms.pop() if len(forms) == 1 else found[0]
        return self._amount(found)

    def _inflected(self, form: str, found: Any) -> str:
        return self._spell(int(found[found.lastindex]), form)

    def _measure(self, found: Any) -> str:
        from babel.units import format_unit

        unit, words = _UNITS[found["unit"]], self._amount(found, "cardinal-masculine")
        if unit == "percent" and self.code in _PERCENT:
            return f"{words} {_PERCENT[self.code]}"
        phrase = format_unit(_value(found), unit, "long", format="0", locale=self.locale)
        return " ".join(regex.sub(r"\d+", f" {words} ", phrase).split())

    def _price(self, found: Any) -> str:
        code, value, scale = self.currencies[found["sign"]], _value(found), found["scale"]
        if short := found.groupdict().get("short"):
            if self.code != "en":
                return found[0]
            scale = {"k": "thousand", "m": "million", "b": "billion"}[short[0].lower()]
        if scale:
            return f"{self._amount(found, 'cardinal-masculine')} {scale} {self._currency(code, 10**6)}"
        names_cents = self.code == "en" and code in _CENTS
        if 0 < value < 1 and not names_cents:
            return found[0]
        if len(found["fraction"] or "00") != 2:
            return f"{self._amount(found)} {self._currency(code, value)}"
        form = "cardinal-feminine" if code == "GBP" and self.code in ("es", "fr", "it", "pt") else "cardinal-masculine"
        words = f"{self._amount(found, form, with_fraction=False)} {self._currency(code, int(value))}"
        if not (cents := int(found["fraction"] or 0)):
            return words
        if names_cents:
            return f"{words} and " * (value >= 1) + f"{self._spell(cents)} {_CENTS[code][cents != 1]}"
        return f"{words} {self._spell(cents)}"

    def _price_range(self, found: Any) -> str:
        return f"{self._spell(int(found['low']))} to {self._price(found)}"

    def _currency(self, code: str, count: Decimal | int) -> str:
        from babel.numbers import get_currency_name

        name, other = (get_currency_name(one, count, self.locale) for one in (code, _NAMESAKES.get(code, code)))
        return " ".join(word for word in regex.split(r"[\s-]", name) if word in regex.split(r"[\s-]", other)) or name

    def _time(self, found: Any) -> str:
        hour, minute = int(found["h"]), int(found["m"] or 0)
        if self.code == "ko":
            hours = self._spell(hour, "cardinal-native-attributive" if 0 < hour <= 12 else "")
            return f"{hours} 시" + f" {self._spell(minute)} 분" * bool(minute)
        if self.code == "en":
            has_half = regex.match(r"(?i) ?[ap]\.?m\b", found.string, pos=found.end())
            sharp = "" if has_half else " o'clock" if 0 < hour <= 12 else " hundred"
            return self._spell(hour) + (f" {'oh ' * (minute < 10)}{self._spell(minute)}" if minute else sharp)
        if self.code not in _CLOCK:
            minutes = self._digits(found["m"]) if minute < 10 else self._spell(minute)
            return f"{self._spell(hour)} {minutes}" if minute else found[0]
        after, before = _CLOCK[self.code]
        hours = self._spell(hour, "cardinal-masculine" if self.code == "de" else "cardinal-feminine")
        words = hours, after.removesuffix("s" * (hour < 2)), *((before, self._spell(minute)) if minute else ())
        return " ".join(filter(None, words))

    def _date(self, found: Any) -> str:
        from babel.dates import format_date

        with contextlib.suppress(ValueError):
            written = format_date(datetime.date(*(int(found[part]) for part in "ymd")), "long", self.locale)
            lead = regex.search(r"\p{L}+ $|$", found.string[max(0, found.start() - 12) : found.start()])[0]
            return self(lead + written).removeprefix(lead)  # the word before decides a German day's ending
        return found[0]

    def _fraction(self, found: Any) -> str:
        count, parts = int(found[1]), int(found[2])
        if count >= parts:
            return found[0]
        name = {2: "half", 4: "quarter"}.get(parts) or self._spell(parts, "ordinal")
        return f"{self._spell(count)} {name}{'s' * (count > 1)}"


def _as_typed(found: Any) -> str:
    return found[0]


def _value(found: Any) -> Decimal:
    return Decimal(regex.sub(r"\D", "", found["whole"]) + (f".{found['fraction']}" if found["fraction"] else ""))


def _any_of(words: Any) -> str:
    return "|".join(map(regex.escape, sorted(words, key=len, reverse=True))) or "(?!)"
