import random

import pytest
import unicode_rbnf
from transformers.models.whisper.english_normalizer import EnglishNumberNormalizer

from tunebook.errors import UserError
from tunebook.text.languages import detect_language, parse_language
from tunebook.text.normalization import as_spoken, has_digits, normalize

READINGS = """
en | $1,204.50 or $0.99 | one thousand two hundred four dollars and fifty cents or ninety-nine cents
en | €3.5 million, £1.01, $5k | three point five million euros, one pound and one penny, five thousand dollars
en | In 1984, 2005 and the 1990s | In nineteen eighty-four, two thousand five and the nineteen nineties
en | 1204 apples | one thousand two hundred four apples
en | At 9:05, 12:00 or 7:00pm | At nine oh five, twelve o'clock or seven pm
en | 10-15%, -5°C, 1 km, .5 | ten to fifteen percent, minus five degrees Celsius, one kilometer, point five
en | The 21st, May 3, 3/4 | The twenty-first, May third, three quarters
en | Call 555-0134 or 007 | Call five five five, zero one three four or zero zero seven
en | Dr. Lee's MP3 on 2024-03-05 | Dr. Lee's MP three on March fifth, twenty twenty-four
en | 2.0.1, 24/7, a1@b.com, www.b2.org/3 | 2.0.1, 24/7, a1@b.com, www.b2.org/3
en | [R][EH1][D] <strong>2</strong> [gasp2] | [R][EH1][D] <strong>two</strong> [gasp2]
de | Am 3. Mai 1984 um 1:05 Uhr | Am dritten Mai neunzehnhundertvierundachtzig um ein Uhr fünf
de | 1.204,50 € oder 1 $ | eintausendzweihundertvier Euro fünfzig oder ein Dollar
de | 3,5 % von 1204 Euro | drei Komma fünf Prozent von eintausendzweihundertvier Euro
de | 14.30 Uhr, 5,- €, 1 Stunde | vierzehn Uhr dreißig, fünf Euro, eine Stunde
en | $20-30 or US$5 at 3.30pm | twenty to thirty dollars or five dollars at three thirty pm
en | $5-$10, ₹2 crore | five to ten dollars, two crore rupees
fr | à 14 h 30, 21h | à quatorze heures trente, vingt-et-une heures
hi | 1947 में 10:00 बजे ₹5 लाख | उन्नीस सौ सैंतालीस में दस बजे पाँच लाख रुपए
zh | 2月2日下午2点，第2次 | 二月二日下午两点，第二次
ja | 5℃ | 五度
fr | Le 1er mai à 1h05, 1 200 €, 80 % | Le premier mai à une heure cinq, mille deux cents euros, quatre-vingts pour cent
es | 21 € a las 2:30, el 2º | veintiún euros a las dos y treinta, el segundo
es-MX | $1,000 | mil pesos
ru | В 1984 году 21 ₽ | В тысяча девятьсот восемьдесят четвертом году двадцать один рубль
pl | 3,5 | trzy przecinek pięć
tr | %15 | yüzde on beş
ko | 2024년 3개 15% | 이천이십사년 세개 십오 퍼센트
hi | ₹1,50,000 १२ | एक लाख पचास हज़ार रुपए बारह
th | ปี๒๕ | ปียี่สิบห้า
zh | 2024年涨了15%，10:30见 | 二零二四年涨了百分之十五，十点三十分见
zh | 第2名，¥1,204，300，200个 [j][ǐ] | 第二名，一千二百零四元，三百，两百个 [j][ǐ]
ja | 2024年、1,000円、１５％ | 二千二十四年、千円、十五パーセント
bn | ১২ 12 | ১২ 12
digits | 12 | 12
"""


@pytest.mark.parametrize("row", READINGS.strip().splitlines())
def test_numbers_are_read_as_a_person_would(row):
    language, typed, spoken = row.split(" | ")
    assert normalize(typed, language) == spoken


IN_DOUBT = """
en | +1 (415) 555-0134 | (020) 7946 0958 | 911 | 12-25-2020 | 3-0 | 1,5 | 5'10" | 50¢ | 1 1/2 | 9/10 | on 3/4
en | a $5 bill | a 5 km run | 3 May | In 1984 things changed | $10 000
de | ihr 2. großes Haus | die 3. Auflage | am 3.5. | Version 2.0 | 1 Frau | 101 Tage | 10 000 | 3-5 Tage | 0,99 €
de | Er wurde 1984 Präsident | 030 1234567
es | 1 gato | 21 años | 200 personas | 1er piso | 1,000 | $1,500.50 | 612 345 678
fr | 1 femme | 2nd | 1939-1945
ru | 2 книги | с 5 друзьями | до 5% | к 2030 году | в 2008 г. | 01.05.2021 | +7 495 123-45-67
hi | 1ला | 3D
th | 10.30 น. | ฿50 | 10:00
zh | 版本2.0.1
ja | 3Dプリンター
"""


@pytest.mark.parametrize("row", IN_DOUBT.strip().splitlines())
def test_a_number_whose_reading_is_in_doubt_keeps_its_digits(row):
    language, *texts = row.split(" | ")
    assert [normalize(text, language) for text in texts] == texts


def test_whisper_reads_english_amounts_back():
    rng, read_back = random.Random(0), EnglishNumberNormalizer()
    for number in (rng.randrange(2, 10 ** rng.randint(1, 9)) for _ in range(200)):
        assert read_back(normalize(f"{number:,}", "en").replace("-", " ")) == str(number)


@pytest.mark.slow
def test_every_language_with_rules_reads_every_kind():
    text = "7, 21, 1984, 250000, 3{}5, -2, 15%, 12 €, $3, 10:05, 5 km"
    languages = [name.replace("_", "-") for name in unicode_rbnf.RbnfEngine.get_supported_languages()]
    kept = [name for name in languages if all(has_digits(normalize(text.format(mark), name)) for mark in ".,")]
    assert kept == ["am", "bs", "ga", "lo", "lt", "ta", "zu"]


def test_a_line_on_which_a_library_fails_stays_as_typed(monkeypatch):
    import wetext

    real = wetext.normalize
    monkeypatch.setattr(wetext, "normalize", lambda text, lang: real(text, lang=lang) if "3" in text else 1 / 0)
    assert normalize("有5个\n有3个", "zh") == "有5个\n有三个"


@pytest.mark.slow
def test_the_expected_language_holds_unless_the_text_speaks_against_it():
    assert as_spoken("Room 12", expected="en") == "Room twelve"
    assert as_spoken("Room 12") == "Room twelve"
    assert as_spoken("Tengo 3 gatos.") == "Tengo 3 gatos."
    assert as_spoken("Tengo 3 gatos.", expected="es") == "Tengo tres gatos."
    assert as_spoken("У меня 3 кошки", expected="en") == "У меня 3 кошки"
    assert as_spoken("Ich habe 3 Katzen.") == "Ich habe drei Katzen."
    assert as_spoken("Ich habe 3 Katzen zu Hause.", expected="en") == "Ich habe drei Katzen zu Hause."
    assert as_spoken("September 5", expected="en") == "September fifth"
    assert as_spoken("Ich habe 3 Katzen.", "en") == "Ich habe three Katzen."
    assert as_spoken("I have 3 cats.", expected="digits") == "I have 3 cats."
    assert [detect_language("東京 3", expected) for expected in (None, "en", "ja")] == ["zh", "zh", "ja"]


def test_a_language_is_a_code_or_a_name():
    names = "DE", "pt_br", "zh-hant-tw", "German", "tl", "xyz"
    assert [parse_language(name, "--language") for name in names] == ["de", "pt-BR", "zh-Hant-TW", "de", "fil", "xyz"]
    with pytest.raises(UserError, match="--language Germish is not"):
        parse_language("Germish", "--language")
