"""Keeps a conversation's images within what a request may have, and a model can read."""

from itertools import count

from msgspec.structs import replace

from app.wire.messages import join_pieces
from llm.errors import RequestError
from llm.frontend.request import UNREAD_IMAGE, Chat, Image, Message, Request

MAX_IMAGES = 500


def within_image_limit(request: Request, reads_images: bool) -> Request:
    """Tools' oldest images make way, as notes. A client cannot take back what its tool returned."""
    chat = request.prompts[0]
    if not (isinstance(chat, Chat) and chat.images):
        return request
    from_users = sum(len(each.images) for each in chat.messages if each.role != "tool")
    if from_users > MAX_IMAGES:
        raise RequestError(f"A conversation may have {MAX_IMAGES} images.", chat.param)
    excess, numbers = len(chat.images) - (MAX_IMAGES if reads_images else from_users), count()

    def noted(result: Message) -> Message:
        text, images = join_pieces(
            UNREAD_IMAGE if isinstance(each, Image) and next(numbers) < excess else each
            for each in result.pieces()
        )
        return replace(result, content=text, images=images)

    messages = (noted(x) if x.role == "tool" and x.images else x for x in chat.messages)
    return replace(request, prompts=(replace(chat, messages=tuple(messages)),))
