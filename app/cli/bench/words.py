"""Common words, each one token in most vocabularies, so prompts have a known length."""

_TEXT = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work night point home
water room mother area money story fact month book eye job word side kind head house service
friend father power hour game line end member law car city name
"""
WORDS = _TEXT.split()
