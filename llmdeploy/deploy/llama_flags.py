"""llama.cpp's flags: those that become keys of a recipe, those that need none, and those refused.

Each table's values are spellings of flags, separated by spaces. One that ends in `=` takes a value,
and `*` matches any text.
"""

# These flags go into the recipe. The keys are the names by which `llama_import.py` asks for them:
# llama.cpp's long flags, except that a sampler's flag has the name of its field in `Sampling`.
TRANSLATED_FLAGS = {
    "model": "-m= --model=",
    "hf_repo": "-hf= -hfr= --hf-repo=",
    "hf_file": "-hff= --hf-file=",
    "alias": "-a= --alias=",
    "ctx_size": "-c= --ctx-size=",
    "parallel": "-np= --parallel=",
    "kv_unified": "-kvu --kv-unified",
    "no_kv_unified": "-no-kvu --no-kv-unified",
    "gpu_layers": "-ngl= --gpu-layers= --n-gpu-layers=",
    "override_tensor": "-ot= --override-tensor=",
    "cpu_moe": "-cmoe --cpu-moe",
    "n_cpu_moe": "-ncmoe= --n-cpu-moe=",
    "n_cpu_ffn": "-ncffn= --n-cpu-ffn=",
    "tensor_split": "-ts= --tensor-split=",
    "device": "-dev= --device=",
    "split_mode": "-sm= --split-mode=",
    "main_gpu": "-mg= --main-gpu=",
    "cache_type_k": "-ctk= --cache-type-k=",
    "cache_type_v": "-ctv= --cache-type-v=",
    "threads": "-t= --threads=",
    "threads_batch": "-tb= --threads-batch=",
    "mmproj": "-mm= --mmproj=",
    "no_mmproj": "--no-mmproj --no-mmproj-auto",
    "no_mmproj_offload": "--no-mmproj-offload",
    "image_max_tokens": "--image-max-tokens=",
    "lora": "--lora=",
    "lora_scaled": "--lora-scaled=",
    "rope_scaling": "--rope-scaling=",
    "rope_scale": "--rope-scale=",
    "rope_freq_scale": "--rope-freq-scale=",
    "rope_freq_base": "--rope-freq-base=",
    "yarn_orig_ctx": "--yarn-orig-ctx=",
    "embeddings": "--embedding --embeddings",
    "rerank": "--rerank --reranking",
    "pooling": "--pooling=",
    "spec_type": "--spec-type=",
    "spec_default": "--spec-default",
    "model_draft": "-md= --model-draft= --spec-draft-model=",
    "hf_repo_draft": "-hfd= -hfrd= --hf-repo-draft= --spec-draft-hf=",
    "draft_max": "--spec-draft-n-max= --draft= --draft-n= --draft-max=",
    "temperature": "--temp= --temperature=",
    "top_k": "--top-k=",
    "top_p": "--top-p=",
    "min_p": "--min-p=",
    "repeat_penalty": "--repeat-penalty=",
    "repeat_last_n": "--repeat-last-n=",
    "presence_penalty": "--presence-penalty=",
    "frequency_penalty": "--frequency-penalty=",
    "host": "--host=",
    "port": "--port=",
    "api_key": "--api-key= --api-key-file=",
    "cors_origins": "--cors-origins=",
    "no_cache_prompt": "--no-cache-prompt",
}

# These flags need no key in a recipe. Each key here is the comment that tells the user why.
IGNORED_FLAGS = {
    "steps are compiled for several sizes, and each batch takes the one that fits it": (
        "-b= --batch-size= -ub= --ubatch-size= --mtmd-batch-max-tokens= --spec-draft-n-ubatch="
    ),
    "attention is always fused": "-fa --flash-attn",
    "batching is always continuous": "-cb --cont-batching -nocb --no-cont-batching",
    "the model's own template is always used, and reasoning and tool calls are always parsed": (
        "--jinja --no-jinja --reasoning-format= "
        "--reasoning-preserve --no-reasoning-preserve --prefill-assistant"
    ),
    "weights are always repacked into the process's own memory": (
        "--mlock --mmap --no-mmap -mmp= -dio --direct-io -lm= --load-mode= -lzm= --lazy-mode= "
        "--repack -nr --no-repack --no-host --check-tensors -rtr -fmoe"
    ),
    "the planner fits the model and places the cache with its layer": (
        "-fit= --fit= -fitt= --fit-target= -fitc= --fit-ctx= -kvo --kv-offload -nkvo "
        "--no-kv-offload --op-offload --no-op-offload -nopo= --mmproj-offload --moe-cache-mib="
    ),
    "the prefix cache manages itself": (
        "--cache-prompt --cache-reuse= -cram= --cache-ram= --swa-full -ctxcp= --ctx-checkpoints= "
        "--swa-checkpoints= -cms= --checkpoint-min-step= -sps= --slot-prompt-similarity= "
        "--slot-save-path= --cache-idle-slots --no-cache-idle-slots -dt= --defrag-thold="
    ),
    "a prompt is never cut or shifted": "--context-shift --no-context-shift --keep=",
    "threads follow the process's affinity, so use taskset, numactl or nice": (
        "-C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= --prio= --poll= -Cb= --cpu-mask-batch= "
        "-Crb= --cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch= --numa= "
        "--threads-http="
    ),
    "the draft's length adapts, and a draft model runs on the first device": (
        "--spec-draft-n-min= --draft-min= --draft-n-min= --spec-draft-p-min= --draft-p-min= "
        "--spec-draft-p-split= --draft-p-split= -ngld= --gpu-layers-draft= --n-gpu-layers-draft= "
        "-devd= --device-draft= -cd= --ctx-size-draft= -td= --threads-draft= -tbd= "
        "--threads-batch-draft= -ctkd= --cache-type-k-draft= -ctvd= --cache-type-v-draft= -otd= "
        "--override-tensor-draft= -cmoed --cpu-moe-draft -ncmoed= --n-cpu-moe-draft= "
        "--spec-draft-cpu-moe --spec-draft-backend-sampling --no-spec-draft-backend-sampling "
        "--spec-draft-*= --spec-ngram-*="
    ),
    "each request sets this": "-n= --predict= --n-predict= -s= --seed=",
    "the samplers are penalties, top-k, top-p, min-p and temperature, in that order": (
        "--xtc-threshold= --dry-*= --dynatemp-exp= --mirostat-*= --adaptive-decay= "
        "-bs --backend-sampling"
    ),
    "chat mode reads its prompt from the terminal or a pipe": (
        "-p= --prompt= -f= --file= -cnv --conversation -no-cnv --no-conversation -i --interactive "
        "-if --interactive-first -st --single-turn -mli --multiline-input -co --color --simple-io "
        "-e --escape --no-escape --display-prompt --no-display-prompt -sp --special"
    ),
    "the web page, /metrics and /props are always there": (
        "--metrics --props --slots --no-slots --ui --webui --no-ui --no-webui --path="
    ),
    "the server sets its own timeouts, and warms up every step": (
        "-to= --timeout= --sse-ping-interval= --warmup --no-warmup"
    ),
    "logs go to standard error": (
        "-v --verbose --log-verbose -lv= --verbosity= --log-verbosity= --log-disable --log-file= "
        "--log-colors --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --perf "
        "--no-perf --verbose-prompt --show-timings --no-show-timings --progress"
    ),
    "a projector is used only if model.projector names it": ("--mmproj-auto --image-min-tokens="),
    "the hub's client reads HF_TOKEN and HF_HUB_OFFLINE": "-hft= --hf-token= --offline",
}

# In llama-bench these spellings mean something else, or take a value.
IGNORED_BENCH_FLAGS = {
    "`llmdeploy bench` takes --prompt, --gen, --depth, --repeat and --json": (
        "-p= --n-prompt= -n= --n-gen= -pg= -d= --n-depth= -r= --repetitions= -o= --output= "
        "-oe= --output-err= --delay="
    )
}
# An ignored flag without `=` may still be followed by one of these, as in `-fa on`.
OPTIONAL_VALUES = ("on", "off", "auto", "0", "1", "true", "false", "0,1", "1,0")

# A recipe cannot do what these flags ask for. Each key here is the reason that the error gives.
REFUSED_FLAGS = {
    "the model's own chat template is always used": "--chat-template= --chat-template-file=",
    "it would shape every answer, and here each request has to ask for that": (
        "--ignore-eos -l= --logit-bias= --grammar= --grammar-file= -j= --json-schema= -jf= "
        "--json-schema-file= --chat-template-kwargs= -rea= --reasoning= --reasoning-effort= "
        "--reasoning-budget= -r= --reverse-prompt= -sys= --system-prompt= -sysf= "
        "--system-prompt-file="
    ),
    "the samplers are penalties, top-k, top-p, min-p and temperature, in that order": (
        "--samplers= --sampler-seq= --sampling-seq= --typical= --typical-p= --top-nsigma= "
        "--top-n-sigma= --xtc-probability= --dry-multiplier= --dynatemp-range= --mirostat= "
        "--adaptive-target="
    ),
    "it changes the model, which is not supported": (
        "--control-vector= --control-vector-scaled= --override-kv= --yarn-*="
    ),
    "the recipe's adapters apply to every request": "--lora-init-without-apply",
    "the server has no TLS; put a proxy before it": "--ssl-key-file= --ssl-cert-file=",
    "describe the hosts in a profile's `cluster` instead": "--rpc= -rpc=",
    "name a file, or use -hf": "-mu= --model-url= -mmu= --mmproj-url= -dr= --docker-repo=",
}

_ZERO = r"0*\.?0+|0\."
_ONE = r"1(\.0*)?"
_NEGATIVE = r"-[\d.]+"
# These are llmdeploy's samplers in llama.cpp's default order. The optional ones between them do
# nothing unless another flag turns them on.
_SAMPLERS = "penalties;(dry;)?(top_n_sigma;)?top_k;(typ_p;)?top_p;min_p;(xtc;)?temperature"
# A refused flag is accepted after all if its value matches here, since it then asks for nothing.
NEUTRAL_VALUES = {
    "--samplers": _SAMPLERS,
    "--sampler-seq --sampling-seq": "ed?s?ky?pmx?t",
    "--typical --typical-p": _ONE,
    "--top-nsigma --top-n-sigma": f"{_ZERO}|{_NEGATIVE}",
    "--adaptive-target": _NEGATIVE,
    "--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast": _NEGATIVE,
    "--xtc-probability --dry-multiplier --dynatemp-range --mirostat": _ZERO,
    "-rea --reasoning": "auto",
    "--reasoning-budget": "-1",
    "--chat-template-kwargs": r"\{\s*\}",
    "-sys --system-prompt --grammar": "",
}
