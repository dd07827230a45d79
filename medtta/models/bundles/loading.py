"""A bundle as a model, with everything that its own inference does around the network."""

from collections.abc import Mapping

from torch import nn

from medtta.errors import InputError
from medtta.models.bundles.bundle import Bundle
from medtta.models.bundles.inferer import inferer_of
from medtta.models.bundles.meaning import Meaning
from medtta.models.bundles.transforms import preprocessing_of
from medtta.models.checkpoints import read_checkpoint
from medtta.models.loaded import LoadedModel
from medtta.models.probe import spatial_dims
from medtta.models.weights import load_weights
from medtta.preprocessing.channel_labels import ChannelLabels
from medtta.preprocessing.pipelines.pipeline import Pipeline


def load_bundle(bundle: Bundle, own_preprocess: bool) -> LoadedModel:
    spec, network = bundle.spec, bundle.network()
    checkpoint = read_checkpoint(bundle.weights.file, trust=spec.trust)
    entries = checkpoint.content if isinstance(checkpoint.content, Mapping) else {}
    named = bundle.weights.key if isinstance(entries.get(bundle.weights.key), Mapping) else None
    load_weights(network, checkpoint, spec.weights_key or named)
    try:
        meaning = Meaning(bundle, _last_channels(network))
    except InputError as error:
        located = str(error).startswith(str(spec.path))
        raise error if located else InputError(f"{bundle.config_file}: {error}") from None
    dims = spatial_dims(network)
    options, layout = inferer_of(bundle, dims)
    options |= {"output": meaning.output} if meaning.output else {}
    pipeline = None
    if own_preprocess and bundle.transforms("preprocessing"):
        compose, back = preprocessing_of(bundle), meaning.interpolated()
        pipeline = Pipeline(compose, dims, layout, spec.pet, back, key="image", section="model")
    channel_labels = meaning.channel_labels if meaning.channel_labels != ChannelLabels() else None
    classes = meaning.classes() or None
    return LoadedModel(
        network, bundle.files, options, pipeline, classes, channel_labels, meaning.postprocessing()
    )


def _last_channels(network: nn.Module) -> int:
    """Without running the network, which may need a large input."""
    stated = (getattr(network, name, None) for name in ("out_channels", "num_classes"))
    layers = (getattr(layer, "out_channels", None) for layer in reversed(list(network.modules())))
    return next((count for count in (*stated, *layers) if isinstance(count, int)), 1)
