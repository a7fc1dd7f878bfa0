"""From text or a conversation to token ids, and to what is needed to read the reply."""

from __future__ import annotations

import operator
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmdeploy.arch.vision import VisionConfig
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.images.loading import MAX_IMAGES, PromptImage, read_image
from llmdeploy.text.chat import IMAGE, Chat
from llmdeploy.text.dialects import HARMONY, HARMONY_ANSWER, dialect_of
from llmdeploy.text.grammar import Grammars, Matcher
from llmdeploy.text.reader import Reader, Start, reader_for
from llmdeploy.text.reply import Reply
from llmdeploy.text.reply_grammar import Format, Shape
from llmdeploy.text.template import ChatTemplate
from llmdeploy.text.tokenizer import Tokenizer

_TOKENIZED_BYTES, _TOKENIZED_BYTES_FOR_EACH_TOKEN = 2 << 20, 16


class PromptTooLong(InputError):
    pass


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    chat: Chat | None = None
    start: Start = "answer"
    images: Sequence[PromptImage] = ()


class Prompter:
    def __init__(
        self,
        header: Header,
        vocabulary: int,
        context: int,
        vision: VisionConfig | None = None,
        image_sources: Sequence[str] = (),
    ) -> None:
        self._vision, self._image_sources = vision, image_sources
        self.tokenizer, self._vocabulary, self._context = Tokenizer(header), vocabulary, context
        self.template = ChatTemplate(self.tokenizer)
        self._dialect = dialect_of(self.tokenizer.template)
        self._grammars = Grammars(self.tokenizer, vocabulary)
        self._reserved = {self.tokenizer.spellings[i]: i for i in self.tokenizer.reserved}
        self._markers = {self._reserved[m] for m in self._dialect.markers if m in self._reserved}

    def render(self, chat: Chat) -> tuple[str, Start]:
        """A conversation that ends with the assistant's words is continued from them."""
        dialect, source, last = self._dialect, self.tokenizer.template, chat.turns[-1]
        if continued := chat.is_continued:
            values = {**chat.template_values, "enable_thinking": False}
            values["add_generation_prompt"] = True
            chat = replace(
                chat, turns=chat.turns[:-1], template_values=values, continue_final_message=False
            )
        text = self.template.render_chat(chat)
        (opening, closing), end = dialect.thought, text[-100:].rstrip()
        if continued:
            lead = HARMONY_ANSWER if dialect is HARMONY else closing * end.endswith(opening)
            return text + lead + self.tokenizer.as_text(self.tokenizable(last.content)), "answer"
        if dialect is HARMONY or end.endswith(opening):
            return text, "open" if dialect is HARMONY else "thought"
        return text, "open" if closing in source and not end.endswith(closing) else "answer"

    def of_chat(self, chat: Chat, limited: bool = True) -> Prompt:
        """Unless `limited`, it may be too long to run, but not too long to count."""
        addresses, mark = list[str](), f"\ufdd2{uuid.uuid4().int}:"  # which no message can hold

        def numbered(image: re.Match[str]) -> str:
            addresses.append(image[1])
            return f"{mark}{len(addresses) - 1};"

        turns = [replace(turn, content=IMAGE.sub(numbered, turn.content)) for turn in chat.turns]
        if addresses and not self._vision:
            raise InputError("this model takes no images: its recipe names no model.projector")
        if len(addresses) > MAX_IMAGES:
            raise InputError(f"a conversation is limited to {MAX_IMAGES} images")
        text, start = self.render(replace(chat, turns=turns))
        text = self._bounded(text) if limited else self.tokenizable(text)
        first, *rest = re.split(rf"{mark}(\d+);", text)
        before, after = self._vision.family.markers if self._vision and rest else ("", "")
        ids, images = self.tokenizer.encode_prompt(first + before), []
        for i, (number, following) in enumerate(zip(rest[::2], rest[1::2], strict=True), 1):
            assert self._vision
            picture = read_image(addresses[int(number)], self._vision, self._image_sources)
            if limited:  # only the pixels of a prompt that can run are kept
                self._fitting(ids + picture.ids(), 1)
                images.append(replace(picture, start=len(ids)))
            ids += picture.ids() + self.tokenizer.encode(
                after + following + before * (2 * i < len(rest))
            )
        return Prompt(self._fitting(ids, 1) if limited else ids, chat, start, images)

    def of_text(self, prompt: str | Sequence[int]) -> Prompt:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_prompt(self._bounded(prompt))
        return Prompt(self.checked(prompt, room=1))

    def _bounded(self, text: str) -> str:
        """Text that cannot fit is refused before the time is spent to tokenize it."""
        if len(text) > 2 * self._context * self.tokenizer.longest_spelling:
            raise PromptTooLong(
                f"the prompt has {len(text)} characters, far more than the context of "
                f"{self._context} tokens can hold"
            )
        return self.tokenizable(text)

    def tokenizable(self, text: str) -> str:
        """Tokenizing takes tens of bytes of memory for each byte of text."""
        most = max(_TOKENIZED_BYTES, _TOKENIZED_BYTES_FOR_EACH_TOKEN * self._context)
        if len(text) > most or len(text.encode(errors="replace")) > most:
            raise PromptTooLong(
                f"the text is longer than {most:,} bytes, the limit for a context of "
                f"{self._context} tokens"
            )
        return text

    def checked(self, tokens: Iterable[int], room: int) -> list[int]:
        return self._fitting(self.known(tokens), room)

    def _fitting(self, ids: list[int], room: int) -> list[int]:
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + room > self._context:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, too many for the context of {self._context}"
            )
        return ids

    def known(self, tokens: Iterable[int]) -> list[int]:
        ids = list(map(operator.index, tokens))
        if ids and (min(ids) < 0 or max(ids) >= self._vocabulary):
            raise InputError(f"token ids must be from 0 to {self._vocabulary - 1}")
        return ids

    def matcher(self, prompt: Prompt, wanted: Format, at_once: int = 1) -> Matcher | None:
        shape = Shape(self._dialect, self._reserved)
        try:
            if prompt.chat:
                grammars = shape.of_reply(prompt.chat, wanted, prompt.start)
            else:
                grammars = shape.of_text(wanted) if wanted else None
        except (TypeError, AttributeError, RecursionError):
            raise InputError("the grammar cannot be enforced: a schema is malformed") from None
        return self._grammars.matcher(grammars, at_once) if grammars else None

    def thought_ending(self) -> list[int]:
        return self.tokenizer.encode(self._dialect.thought[1])

    def reply(
        self, prompt: Prompt, max_tokens: int, stops: Sequence[str], ignore_eos: bool
    ) -> Reply:
        if not (chat := prompt.chat):
            return Reply(self.tokenizer, Reader(), max_tokens, stops, ignore_eos)
        reader = reader_for(self._dialect, chat.schemas, prompt.start)
        return Reply(
            self.tokenizer, reader, max_tokens, stops, ignore_eos, self._markers, chat.one_call
        )
