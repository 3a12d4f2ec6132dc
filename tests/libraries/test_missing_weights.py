import pytest
from safetensors.torch import load_file, save_file

import prunus
from prunus.cli import main


@pytest.mark.parametrize(("absent", "status"), [("encoder.pooler", 0), ("patch_embeddings", 1)])
def test_a_folder_may_lack_only_layers_without_effect(absent, status, tmp_path):
    import transformers as tf

    encoder = tf.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    decoder = tf.TrOCRConfig(
        vocab_size=32, d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32
    )
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    tf.VisionEncoderDecoderModel(config).save_pretrained(tmp_path / "dense")
    file = tmp_path / "dense" / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if absent not in name}, file)
    arguments = [str(file.parent), "--ratio", "0.5", "--no-calibration"]
    with pytest.raises(SystemExit) as stop:
        main(["prune", *arguments, "--out", str(tmp_path / "small")])
    assert stop.value.code == status
    assert status or prunus.load(tmp_path / "small").num_parameters()
