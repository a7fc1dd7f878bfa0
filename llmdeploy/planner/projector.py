"""Plans the vision encoder, at each site where it may run."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmdeploy.arch.from_header import read_vision_config
from llmdeploy.arch.tensors import TensorSpec
from llmdeploy.arch.vision import VisionConfig
from llmdeploy.checkpoint.source import Source, locate_source
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.planner.kernel_limits import check_sizes, head_dim_multiple, weight_type_problem
from llmdeploy.planner.unplaced import Places, never_loaded, place_tensor
from llmdeploy.plans.model_plan import ModelPlan, ProjectorPlan
from llmdeploy.plans.sites import CPU, GPU
from llmdeploy.spec.recipe import HUB_PREFIX, Recipe
from pallas_kernels.formats import FORMATS

# Patches that are computed at once. Both are whole pages, and whole tokens in every family.
_CHUNK_PATCHES_ON_CPU = 576
_CHUNK_PATCHES_ON_GPU = 2304


class Projector:
    """The recipe's projector, read and checked against its language model."""

    def __init__(self, recipe: Recipe, language_model: ModelPlan) -> None:
        self._recipe = recipe
        self._language_model = language_model
        with _blaming_the_recipe_key():
            self._source = _locate(recipe, language_model.source)
            self._header = self._source.header()
            loaded = self._config_at(CPU).tensors
            self.tensor_names = [name for name in self._header.tensors if name in loaded]
            for name in self.tensor_names:
                type_name = self._header.tensors[name].type
                if problem := weight_type_problem(type_name, language_model):
                    raise InputError(f"{name} is {type_name}, {problem}")

    def plans(self, recipe_places: Places) -> list[ProjectorPlan]:
        """The best first. It runs whole at one site, so a rule on any tensor moves all of it."""
        places = {recipe_places[name] for name in self.tensor_names if name in recipe_places}
        places = {"gpu" if place == GPU else place for place in places}
        if len(places) > 1 or places - {"gpu", CPU}:
            problem = (
                f"the projector runs whole on gpu:0 or cpu, not {' and '.join(sorted(places))}"
            )
            raise RecipeError(("placement",), problem)
        if self._language_model.kernels.backend == CPU or places == {CPU}:
            sites = [CPU]
        elif places:
            sites = [GPU]
        else:
            sites = [GPU, CPU]
        with _blaming_the_recipe_key():
            return [self._plan_at(site) for site in sites]

    def _config_at(self, site: str) -> VisionConfig:
        return read_vision_config(
            self._header,
            self._language_model.model,
            max_image_tokens=self._recipe.model.image_tokens,
            head_dim_multiple=head_dim_multiple(self._language_model.kernels_at(site).family),
        )

    def _plan_at(self, site: str) -> ProjectorPlan:
        kernels = self._language_model.kernels_at(site)
        profile = self._language_model.profile
        model = self._config_at(site)
        tensors = {}
        for name, info in self._header.tensors.items():
            if spec := model.tensors.get(name):
                type_name = self._planned_type(spec)
                tensors[name] = place_tensor(spec, type_name, site, kernels, profile, pinned=False)
            else:
                tensors[name] = never_loaded(info)
        # The setting that gives the language model's cache float32's range does so for this one.
        needs_range = self._recipe.quantization.kv_cache in ("f32", "bf16")
        cache_type = "f32" if kernels.family == "xla" or needs_range else "f16"
        check_sizes(kernels.family, model, tensors, cache_type)
        return ProjectorPlan(
            source=self._source,
            profile=profile,
            kernels=kernels,
            model=model,
            tensors=tensors,
            layer_sites=(site,) * len(model.layers),
            site=site,
            chunk_patches=_CHUNK_PATCHES_ON_GPU if kernels.on_gpu else _CHUNK_PATCHES_ON_CPU,
            cache_type=cache_type,
        )

    def _planned_type(self, spec: TensorSpec) -> str:
        """`quantization.projector` applies to the matrices whose rows can be whole blocks."""
        requested = self._recipe.quantization.projector
        stored = self._header.tensors[spec.name].type
        if not requested or not spec.is_matrix or spec.keeps_type:
            return stored
        return (
            requested if spec.can_pad or spec.shape[-1] % FORMATS[requested].block == 0 else stored
        )


def _locate(recipe: Recipe, model_source: Source) -> Source:
    """For a model on the hub, a relative name means a file of the same repository."""
    name = recipe.model.projector or ""
    if recipe.model.source.startswith(HUB_PREFIX) and not name.startswith((HUB_PREFIX, "/")):
        source = Source(model_source.location, model_source.commit, name)
    else:
        source = locate_source(name, None, None)
    if not source.file or not name.lower().endswith(".gguf"):
        raise InputError("name a .gguf file")
    return source


@contextmanager
def _blaming_the_recipe_key() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise RecipeError(("model", "projector"), str(error)) from None
