"""Tiny random instances of diffusers' real pipeline classes. Each builder returns a pipeline, ready to be saved."""

import string

import diffusers
import torch
import transformers as hf
from tokenizers import pre_tokenizers

WIDTH = 16
LAYERS = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = LAYERS | {"vocab_size": 260, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
HEADS = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
SMALL_CONVOLUTIONS = {"norm_num_groups": 2, "layers_per_block": 1}
CLIP_TOKENS = ["<|startoftext|>", "<|endoftext|>", *(c + end for end in ("", "</w>") for c in string.ascii_lowercase)]


def build_clip(model_class=hf.CLIPTextModel):
    tokens = {"vocab_size": len(CLIP_TOKENS), "bos_token_id": 0, "eos_token_id": 1}
    return model_class(hf.CLIPTextConfig(projection_dim=WIDTH, **tokens, **LAYERS)).eval()


def build_clip_tokenizer():
    vocab = {token: index for index, token in enumerate(CLIP_TOKENS)}
    return hf.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def build_t5(width=WIDTH):
    return hf.T5EncoderModel(hf.T5Config(vocab_size=32, d_model=width, d_kv=8, d_ff=16, num_layers=1, num_heads=2))


def build_t5_tokenizer():
    tokens = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]
    return hf.T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=0, model_max_length=77)


def build_qwen_tokenizer():
    vocab = {token: n for n, token in enumerate(["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    return hf.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template="user: {{ messages[0]['content'] }}")


def build_gemma_tokenizer():
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.ascii_letters]
    return hf.GemmaTokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[], model_max_length=77)


def build_vae(downsampling_count=0, model_class=diffusers.AutoencoderKL, **config):
    levels = downsampling_count + 1
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    return model_class(block_out_channels=[8] * levels, latent_channels=4, **blocks, **SMALL_CONVOLUTIONS, **config)


def build_unet(**config):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return diffusers.UNet2DConditionModel(
        16, block_out_channels=[8], attention_head_dim=2, **blocks, **SMALL_CONVOLUTIONS, **config
    )


def amplify_weights(transformer):
    """Reinitialize with larger weights. At their default scale, the prompt would hardly change a pixel."""
    for parameter in transformer.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=1.5 * parameter[0].numel() ** -0.5)
    return transformer


def build_stable_diffusion(**unet_config):
    """SD 2.1, which predicts v and has linear projections."""
    torch.manual_seed(0)
    return diffusers.StableDiffusionPipeline(
        vae=build_vae(),
        text_encoder=build_clip(),
        tokenizer=build_clip_tokenizer(),
        unet=build_unet(cross_attention_dim=WIDTH, use_linear_projection=True, **unet_config),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, prediction_type="v_prediction"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_flux(guidance_embeds=True):
    """FLUX.1-dev, or FLUX.1-schnell without the guidance embedding."""
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=guidance_embeds,
        axes_dims_rope=(4, 2, 2),
        **HEADS,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=build_vae(shift_factor=0.1),
        text_encoder=build_clip(),
        tokenizer=build_clip_tokenizer(),
        text_encoder_2=build_t5().eval(),
        tokenizer_2=build_t5_tokenizer(),
        transformer=amplify_weights(transformer),
    )


def build_sdxl():
    torch.manual_seed(0)
    sizes = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 6 * 2 + WIDTH}
    return diffusers.StableDiffusionXLPipeline(
        vae=build_vae(),
        text_encoder=build_clip(),
        text_encoder_2=build_clip(hf.CLIPTextModelWithProjection),
        tokenizer=build_clip_tokenizer(),
        tokenizer_2=build_clip_tokenizer(),
        unet=build_unet(cross_attention_dim=2 * WIDTH, addition_embed_type="text_time", **sizes),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading"),
    )


def build_sd3(with_t5=True, **scheduler):
    torch.manual_seed(0)
    widths = {"joint_attention_dim": 2 * WIDTH, "caption_projection_dim": WIDTH, "pooled_projection_dim": 2 * WIDTH}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(sample_size=16, in_channels=4, out_channels=4, **widths, **HEADS),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**scheduler),
        vae=build_vae(shift_factor=0.1),
        text_encoder=build_clip(hf.CLIPTextModelWithProjection),
        tokenizer=build_clip_tokenizer(),
        text_encoder_2=build_clip(hf.CLIPTextModelWithProjection),
        tokenizer_2=build_clip_tokenizer(),
        text_encoder_3=build_t5(2 * WIDTH).eval() if with_t5 else None,
        tokenizer_3=build_t5_tokenizer() if with_t5 else None,
    )


def build_flux2_klein(is_distilled=False):
    torch.manual_seed(0)
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_single_layers=1,
        joint_attention_dim=3 * WIDTH,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=False,
        **HEADS,
    )
    return diffusers.Flux2KleinPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=build_vae(model_class=diffusers.AutoencoderKLFlux2),
        text_encoder=hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER | {"num_hidden_layers": 27})),  # It reads the 27th.
        tokenizer=build_qwen_tokenizer(),
        transformer=amplify_weights(transformer),
        is_distilled=is_distilled,
    )


def build_qwen_image():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = DECODER | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0}
    vision = {"depth": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_heads": 2, "out_hidden_size": WIDTH}
    latents = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, joint_attention_dim=WIDTH, axes_dims_rope=(4, 2, 2), **HEADS
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 2], temperal_downsample=[False], **latents),
        text_encoder=hf.Qwen2_5_VLForConditionalGeneration(hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision)),
        tokenizer=build_qwen_tokenizer(),
        transformer=amplify_weights(transformer),
    )


def build_sana():
    torch.manual_seed(0)
    levels = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    codec = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in levels.items()}
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": WIDTH}
    return diffusers.SanaPipeline(
        tokenizer=build_gemma_tokenizer(),
        text_encoder=hf.Gemma2Model(hf.Gemma2Config(**DECODER)),
        vae=diffusers.AutoencoderDC(latent_channels=4, **codec),
        transformer=diffusers.SanaTransformer2DModel(4, 4, caption_channels=WIDTH, **cross, **HEADS),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def build_pixart():
    torch.manual_seed(0)
    widths = {"cross_attention_dim": WIDTH, "caption_channels": WIDTH}
    return diffusers.PixArtSigmaPipeline(
        tokenizer=build_t5_tokenizer(),
        text_encoder=build_t5().eval(),
        vae=build_vae(downsampling_count=3),
        transformer=amplify_weights(diffusers.PixArtTransformer2DModel(sample_size=32, **widths, **HEADS)),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


def build_z_image():
    torch.manual_seed(0)
    heads = {"n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [4, 2, 2]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, dim=WIDTH, cap_feat_dim=WIDTH, **heads)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=build_vae(shift_factor=0.1),
        text_encoder=hf.Qwen3Model(hf.Qwen3Config(**DECODER)),
        tokenizer=build_qwen_tokenizer(),
        transformer=transformer,
    )


def build_prx():
    """Save and load it before calling it, since its text encoder has the config that belongs on disk."""
    from transformers.models.t5gemma.modeling_t5gemma import T5GemmaEncoder

    torch.manual_seed(0)
    text_encoder = T5GemmaEncoder(hf.T5GemmaModuleConfig(dropout_rate=0.0, **DECODER))
    text_encoder.config = hf.T5GemmaConfig(encoder=DECODER, decoder=DECODER, vocab_size=DECODER["vocab_size"])
    transformer = diffusers.PRXTransformer2DModel(
        in_channels=4, context_in_dim=WIDTH, hidden_size=WIDTH, num_heads=2, depth=1, axes_dim=[4, 4]
    )
    return diffusers.PRXPipeline(
        transformer=amplify_weights(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        text_encoder=text_encoder,
        tokenizer=build_gemma_tokenizer(),
        vae=build_vae(shift_factor=0.1),
    )


def build_lumina():
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "num_kv_heads": 1, "multiple_of": 16}
    transformer = diffusers.LuminaNextDiT2DModel(sample_size=4, num_layers=1, cross_attention_dim=WIDTH, **sizes)
    transformer.layers[0].gate.data.fill_(1)  # It starts at zero, which hides the text.
    return diffusers.LuminaPipeline(
        transformer=amplify_weights(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=build_vae(downsampling_count=3),
        text_encoder=hf.GemmaModel(hf.GemmaConfig(**DECODER)),
        tokenizer=build_gemma_tokenizer(),
    )


def build_deepfloyd():
    """A pixel-space model, which predicts its variance too."""
    torch.manual_seed(0)
    return diffusers.IFPipeline(
        tokenizer=build_t5_tokenizer(),
        text_encoder=build_t5().eval(),
        unet=build_unet(cross_attention_dim=WIDTH, in_channels=3, out_channels=6),
        scheduler=diffusers.DDPMScheduler(variance_type="learned_range", thresholding=True),
        safety_checker=None,
        feature_extractor=None,
        watermarker=None,
        requires_safety_checker=False,
    )


def build_z_image_omni():
    siglip = hf.Siglip2VisionModel(hf.Siglip2VisionConfig(**LAYERS))
    return diffusers.ZImageOmniPipeline(
        **build_z_image().components, siglip=siglip, siglip_processor=hf.Siglip2ImageProcessor()
    )


def build_latent_consistency():
    components = build_stable_diffusion(time_cond_proj_dim=8).components | {"scheduler": diffusers.LCMScheduler()}
    return diffusers.LatentConsistencyModelPipeline(**components, requires_safety_checker=False)


def build_cascade():
    """Two pipelines in one, neither of which has a component with a denoiser's usual name."""
    from diffusers.pipelines.deprecated.wuerstchen import PaellaVQModel

    torch.manual_seed(0)
    layers = {"down_num_layers_per_block": (1, 1), "up_num_layers_per_block": (1, 1), "num_attention_heads": (2, 2)}
    sizes = layers | {"conditioning_dim": WIDTH, "block_out_channels": (WIDTH, WIDTH), "dropout": (0.0, 0.0)}
    sizes |= {"clip_text_pooled_in_channels": WIDTH}
    prior = diffusers.StableCascadeUNet(clip_text_in_channels=WIDTH, clip_image_in_channels=WIDTH, **sizes)
    decoder = diffusers.StableCascadeUNet(4, 4, patch_size=2, effnet_in_channels=16, **sizes)
    return diffusers.StableCascadeCombinedPipeline(
        tokenizer=build_clip_tokenizer(),
        text_encoder=build_clip(hf.CLIPTextModelWithProjection),
        decoder=amplify_weights(decoder),
        scheduler=diffusers.DDPMWuerstchenScheduler(),
        vqgan=PaellaVQModel(bottleneck_blocks=1, embed_dim=WIDTH, num_vq_embeddings=2),
        prior_prior=amplify_weights(prior),
        prior_text_encoder=build_clip(hf.CLIPTextModelWithProjection),
        prior_tokenizer=build_clip_tokenizer(),
        prior_scheduler=diffusers.DDPMWuerstchenScheduler(),
    )
