"""Tool-call formats. To add one, write a module with a `FAMILY` and list it here."""

from kvfs.chat.families import hermes, qwen_xml
from kvfs.chat.families.family import Family, Schemas

__all__ = ["FAMILIES", "Family", "Schemas"]

FAMILIES = (hermes.FAMILY, qwen_xml.FAMILY)
