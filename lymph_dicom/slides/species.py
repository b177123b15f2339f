"""Normalization of the patient's species, from codes or from free text in many languages."""

import re
import unicodedata

from pydicom import Dataset

_CODES = {
    "dog": "448771007 388490000 36855005 69986009 L-80700 L-88121 L-88124 726821 9615",
    "cat": "448169003 388626009 23826000 L-80A00 L-00376 L-000F9 183798 9685",
    "human": "337915000 30996001 L-85003 L-85B00 180092 9606",
}
_NAMES = {
    "dog": "dog dogs canine canis canis_familiaris canis_lupus_familiaris k9 puppy hund hunde hündin rüde "
    "hond chien chienne canin cane cagna canino canina perro perra cão cachorro cadela gos pies pes kutya "
    "koira câine köpek собака пёс σκύλος 犬 狗 イヌ いぬ 개",
    "cat": "cat cats feline felis felis_catus felis_domesticus felis_silvestris_catus kitten katze kater "
    "hauskatze kat katt chat chatte félin gatto gatta felino felina gato gata gat kot kočka mačka macska "
    "kissa pisică kedi кошка кот кіт γάτα 猫 貓 ネコ ねこ 고양이",
    "human": "human homo_sapiens homo_sapiens_sapiens mensch mens humain humano umano człowiek člověk "
    "människa menneske ihminen insan человек άνθρωπος 人 人类 ヒト 사람",
}
# These qualify a name without changing the species, as "prairie" or "guinea" would.
_QUALIFIERS = {"domestic", "species", "organism", "genus", "subspecies", "male", "female"}
_PLACEHOLDERS = {"", "unknown", "unspecified", "not_specified", "none", "n_a", "na"}


def normalize_species(text: str) -> str:
    """Return "dog", "cat" or "human" if `text` names exactly one of them, and otherwise `text` itself."""
    # "Dog (Beagle)" and "Katze, EKH" name the species in one of their parts.
    candidates = {_SPECIES_BY_NAME.get(_normalize_words(part)) for part in re.split(r"[(),;/^:]| - ", text)}
    matches = [species for species in candidates if species]
    return matches[0] if len(matches) == 1 else text.strip()


def read_species(header: Dataset) -> str | None:
    """Return the species in `header`, or None. A conflicting code and text give, e.g., "cat or dog"."""
    texts = [
        _SPECIES_BY_CODE.get(str(code.get("CodeValue")))
        or str(code.get("CodeMeaning") or code.get("CodeValue", ""))
        for code in header.get("PatientSpeciesCodeSequence") or []
    ]
    texts.append(str(header.get("PatientSpeciesDescription") or ""))
    names = [normalize_species(text) for text in texts if _normalize_words(text) not in _PLACEHOLDERS]
    recognized = sorted({species for species in names if species in _NAMES})
    return " or ".join(recognized) or next(iter(names), None)


def _normalize_words(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold())
    words = re.findall(r"[^\W_]+", "".join(letter for letter in letters if not unicodedata.combining(letter)))
    return "_".join(word for word in words if word not in _QUALIFIERS)


_SPECIES_BY_CODE = {code: species for species, codes in _CODES.items() for code in codes.split()}
_SPECIES_BY_NAME = {
    _normalize_words(name): species for species, names in _NAMES.items() for name in names.split()
}
