"""Turns text or a conversation into token ids, and sets up the handling of the model's output."""

import operator
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmdeploy.arch.vision import VisionConfig
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.images.loading import MAX_IMAGES, PromptImage, read_image
from llmdeploy.text.chat import IMAGE_PATTERN, Chat
from llmdeploy.text.chat_template import ChatTemplate
from llmdeploy.text.detokenizer import Detokenizer
from llmdeploy.text.grammar import GrammarCompiler, GrammarMatcher
from llmdeploy.text.grammar_sandbox import grammar_error
from llmdeploy.text.output_parser import OutputParser, OutputStart, make_output_parser
from llmdeploy.text.reply_grammar import ReplyGrammarBuilder, StructuredOutput
from llmdeploy.text.tokenizer import Tokenizer
from llmdeploy.text.tool_call_families import HARMONY, HARMONY_ANSWER_START, detect_tool_call_format

# The text that may be tokenized at once grows with the context, from this minimum.
_MIN_TEXT_LIMIT_BYTES = 2 << 20
_TEXT_LIMIT_BYTES_PER_TOKEN = 16
_PROMPT_TAIL_CHARACTERS = 100  # enough to hold a reasoning marker and the white space after it


class PromptTooLong(InputError):
    """The prompt does not fit in the context. HTTP clients get `context_length_exceeded`."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt."""

    ids: list[int]
    chat: Chat | None = None  # None for a raw prompt, whose output is not parsed
    output_start: OutputStart = "answer"
    images: Sequence[PromptImage] = ()


class PromptProcessor:
    """Holds a model's tokenizer, chat template and tool-call format. Any thread may use it."""

    def __init__(
        self,
        header: Header,
        vocab_size: int,
        context_length: int,
        vision: VisionConfig | None = None,
        image_sources: Sequence[str] = (),
    ) -> None:
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._vision = vision
        self._image_sources = image_sources
        self.tokenizer = Tokenizer(header)
        self._chat_template = ChatTemplate(self.tokenizer)
        self._call_format = detect_tool_call_format(self.tokenizer.chat_template)
        self._grammar_compiler = GrammarCompiler(self.tokenizer, vocab_size)
        self._reserved_tokens = {
            self.tokenizer.token_texts[token]: token for token in self.tokenizer.reserved_ids
        }
        markers = "\n".join(self._call_format.markers)
        self._marker_ids = {
            token for text, token in self._reserved_tokens.items() if text in markers
        }

    def encode_text(self, prompt: str | Sequence[int]) -> Prompt:
        """Makes a raw prompt from text or token ids, without the chat template."""
        if isinstance(prompt, str):
            self._check_text_may_fit(prompt)
            prompt = self.tokenizer.encode_prompt(prompt)
        return Prompt(self.validate_prompt_ids(prompt, room=1))

    def encode_chat(self, chat: Chat, count_only: bool = False) -> Prompt:
        """Renders and tokenizes a conversation, and loads its images.

        With `count_only` the prompt may be longer than the context, and it keeps no pixels.
        """
        chat_with_placeholders, image_urls, placeholder = _replace_images(chat)
        if image_urls and not self._vision:
            raise InputError("this model takes no images: its recipe names no model.projector")
        if len(image_urls) > MAX_IMAGES:
            raise InputError(f"a conversation is limited to {MAX_IMAGES} images")
        text, output_start = self.render(chat_with_placeholders)
        if count_only:
            self.check_text_size(text)
        else:
            self._check_text_may_fit(text)

        # A template may drop or repeat an image, so the placeholders say which comes where.
        parts = placeholder.split(text)
        texts = parts[0::2]
        rendered_urls = [image_urls[int(number)] for number in parts[1::2]]
        ids, images = self._encode_with_images(texts, rendered_urls, count_only)
        if not count_only:
            self._check_fits(ids, room=1)
        return Prompt(ids, chat=chat, output_start=output_start, images=images)

    def _encode_with_images(
        self, texts: list[str], image_urls: list[str], count_only: bool
    ) -> tuple[list[int], list[PromptImage]]:
        """Tokenizes `texts` with one image between each two of them."""
        if not image_urls:
            return self.tokenizer.encode_prompt(texts[0]), []
        assert self._vision
        image_start, image_end = self._vision.family.markers
        ids = self.tokenizer.encode_prompt(texts[0] + image_start)
        images = []
        for number, url in enumerate(image_urls, 1):
            image = read_image(url, self._vision, self._image_sources)
            if not count_only:  # Pixels are kept only while the prompt can still run.
                self._check_fits(ids + image.ids(), room=1)
                images.append(replace(image, start=len(ids)))
            following_text = image_end + texts[number]
            if number < len(image_urls):
                following_text += image_start
            ids += image.ids() + self.tokenizer.encode(following_text)
        return ids, images

    def render(self, chat: Chat) -> tuple[str, OutputStart]:
        """Applies the chat template. Also returns the state in which the model's output starts."""
        if chat.is_continued:
            return self._render_continuation(chat), "answer"
        text = self._chat_template.render_chat(chat)
        call_format = self._call_format
        if call_format is HARMONY:
            return text, "undecided"
        if _ends_with_marker(text, call_format.reasoning_start):
            return text, "reasoning"
        can_reason = call_format.reasoning_end in self.tokenizer.chat_template
        if can_reason and not _ends_with_marker(text, call_format.reasoning_end):
            return text, "undecided"
        return text, "answer"

    def _render_continuation(self, chat: Chat) -> str:
        """Renders all but the last message, and starts the assistant's answer with that one."""
        kwargs = {**chat.template_kwargs, "enable_thinking": False, "add_generation_prompt": True}
        earlier = replace(
            chat, messages=chat.messages[:-1], template_kwargs=kwargs, continue_final_message=False
        )
        text = self._chat_template.render_chat(earlier)
        if self._call_format is HARMONY:
            text += HARMONY_ANSWER_START
        elif _ends_with_marker(text, self._call_format.reasoning_start):
            text += self._call_format.reasoning_end
        answer = chat.messages[-1].content
        self.check_text_size(answer)
        return text + self.tokenizer.escape_control_tokens(answer)

    def _check_text_may_fit(self, text: str) -> None:
        """Refuses text that cannot fit in the context, before time is spent on tokenizing it."""
        # Escaping a control token doubles its length.
        if len(text) > 2 * self._context_length * self.tokenizer.max_token_length:
            raise PromptTooLong(
                f"the prompt has {len(text)} characters, far more than the context of "
                f"{self._context_length} tokens can hold"
            )
        self.check_text_size(text)

    def check_text_size(self, text: str) -> None:
        """Refuses text that is too large to tokenize, which takes tens of bytes for each byte."""
        limit = max(_MIN_TEXT_LIMIT_BYTES, _TEXT_LIMIT_BYTES_PER_TOKEN * self._context_length)
        if len(text) > limit or len(text.encode(errors="replace")) > limit:
            raise PromptTooLong(
                f"the text is longer than {limit:,} bytes, the limit for a context of "
                f"{self._context_length} tokens"
            )

    def validate_prompt_ids(self, tokens: Iterable[int], room: int) -> list[int]:
        """Returns the ids if they are valid and leave `room` tokens of the context free."""
        ids = self.validate_token_ids(tokens)
        self._check_fits(ids, room)
        return ids

    def _check_fits(self, ids: list[int], room: int) -> None:
        if not ids:
            raise InputError("the prompt is empty")
        if len(ids) + room > self._context_length:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, too many for the context of "
                f"{self._context_length}"
            )

    def validate_token_ids(self, tokens: Iterable[int]) -> list[int]:
        """Returns the ids as a list if all of them are in the vocabulary."""
        ids = list(map(operator.index, tokens))
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            raise InputError(f"token ids must be from 0 to {self._vocab_size - 1}")
        return ids

    def compile_grammar(
        self, prompt: Prompt, structured_output: StructuredOutput, num_concurrent: int = 1
    ) -> GrammarMatcher | None:
        """Compiles the grammar of the output. Returns None if the output is unconstrained.

        `num_concurrent` is how many sequences may follow the grammar at the same time.
        """
        builder = ReplyGrammarBuilder(self._call_format, self._reserved_tokens)
        try:
            if prompt.chat:
                grammars = builder.for_chat(prompt.chat, structured_output, prompt.output_start)
            else:
                grammars = builder.for_raw_prompt(structured_output)
        except TypeError, AttributeError, RecursionError:
            raise grammar_error("a schema is malformed") from None
        return self._grammar_compiler.compile(grammars, num_concurrent) if grammars else None

    def reasoning_end_ids(self) -> list[int]:
        """The token ids with which the model ends its reasoning."""
        return self.tokenizer.encode(self._call_format.reasoning_end)

    def make_detokenizer(
        self, prompt: Prompt, max_tokens: int, stops: Sequence[str], ignore_eos: bool
    ) -> Detokenizer:
        """Makes the detokenizer for one sequence that continues `prompt`."""
        chat = prompt.chat
        if not chat:
            return Detokenizer(
                self.tokenizer, OutputParser(), max_tokens, stops, ignore_eos=ignore_eos
            )
        return Detokenizer(
            self.tokenizer,
            make_output_parser(
                self._call_format, chat.tool_schemas, prompt.output_start, chat.is_continued
            ),
            max_tokens=max_tokens,
            stops=stops,
            ignore_eos=ignore_eos,
            marker_ids=self._marker_ids,
            stop_after_tool_call=not chat.parallel_tool_calls,
        )


def _replace_images(chat: Chat) -> tuple[Chat, list[str], re.Pattern[str]]:
    """Replaces each image by a short numbered placeholder, which passes through the template.

    Returns the new conversation, the images' URLs, and a pattern that captures the number.
    """
    prefix = f"\ufdd2{uuid.uuid4().int}:"  # It is random, so that no message can contain it.
    urls: list[str] = []

    def to_placeholder(image: re.Match[str]) -> str:
        urls.append(image[1])
        return f"{prefix}{len(urls) - 1};"

    messages = [
        replace(message, content=IMAGE_PATTERN.sub(to_placeholder, message.content))
        for message in chat.messages
    ]
    return replace(chat, messages=messages), urls, re.compile(rf"{prefix}(\d+);")


def _ends_with_marker(text: str, marker: str) -> bool:
    return text[-_PROMPT_TAIL_CHARACTERS:].rstrip().endswith(marker)
