"""The kinds of value that flags take."""

import argparse
import re
from fractions import Fraction


def number(text: str) -> float:
    try:
        numerator, slash, denominator = text.partition("/")
        return float(Fraction(numerator) / Fraction(denominator if slash else 1))
    except ValueError, ZeroDivisionError, OverflowError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.03 or 8/255") from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    value = float(Fraction(text[:-1]) / 100) if text.endswith("%") else number(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an accuracy such as 0.4 or 40%")
    return value


def norm(text: str) -> float:
    return float(text.lower().removeprefix("l"))


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text
