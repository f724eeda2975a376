"""The shared config keys, with their defaults. Each recipe's file declares its own.

Other configs hold only what differs from their parent. `reef-jax config` prints the comments above
and beside a key as its meaning, so each must make sense alone.
"""

from ml_collections import ConfigDict, FieldReference

from reef_jax.core.config import Default, DefaultNumber, OpenKeys, add_keys
from reef_jax.recipes import SHIPPED_RECIPES


def _plugin(default: object) -> FieldReference:
    """It takes a name, file.py:name, module:name, or in Python the object itself."""
    return FieldReference(default, object)


def get_config() -> ConfigDict:
    """Locked, so that a misspelt key in a variant fails on the line that sets it."""
    config = ConfigDict()
    config.seed = 0  # Of the order of tasks, the sampling and a new adapter.
    # grpo, ppo, sft, dpo, reward_model, teach, distil, ttt_discover and guidance_ttt train under
    # `run`, openclaw under `serve`, and sao under either; none only serves. reefine, skillclaw,
    # gepa, meta_harness, ace and reasoning_bank search over the harness, under either.
    config.recipe = _plugin("grpo")
    config.experiment = ""  # homework or two_loops makes `run` carry out that experiment.
    config.steps = 100  # The run's length. Raise it to extend a finished run.
    # math, math_verify, multiple_choice, short_text, code, code_partial, judge, reasoning_gym,
    # random, model:RUN for a reward model, or your own. Commas list several. With `env`, no reward
    # is applied unless you set one.
    config.reward = _plugin(Default("math"))
    config.reward_weights = ()  # One for each reward. Empty is all ones.
    # Calls of your own reward at a time. 0 is 32 if it is async or verl's, and otherwise 1.
    config.reward_workers = 0
    config.reward_timeout = 600.0  # Seconds for one call of your own reward, tool or environment.
    config.env = _plugin("")  # guess_number, openenv or your own class. Empty is one reply.
    config.user = OpenKeys()  # Any keys of your own. A plug-in reads them from `config`.

    model = config.model = ConfigDict()
    model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A hub id, a folder, a run or an adapter.
    model.revision = ""  # A branch, tag or commit of it. A run keeps the commit that it began with.
    model.lora_rank = 0  # Of the LoRA adapter. 0 trains every parameter.
    model.lora_alpha = 0.0  # The adapter is scaled by this over its rank. 0 means twice the rank.
    # The projections that get an adapter.
    model.lora_targets = (
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
    )
    model.dtype = "auto"  # Of the computation. auto is float32 on a CPU, else bfloat16.
    model.base_dtype = "auto"  # Of frozen weights in memory: as model.dtype, or bfloat16.
    model.remat = False  # Recompute each whole layer in the backward pass, to save memory.
    model.remat_keeps = ()  # The projections, or attention, whose outputs model.remat keeps.
    model.scan_layers = False  # Compile one layer for all. For accelerators: a CPU runs it slower.
    model.attention = "auto"  # splash on a TPU, cudnn on a GPU in bfloat16, and otherwise xla.
    model.decode_attention = "auto"  # pallas beside splash, cudnn beside cudnn, and otherwise xla.
    model.experts = "auto"  # ragged_dot on a TPU, mosaic on an H100 or H200, and otherwise xla.
    model.replay_experts = True  # The update gives each token the experts that the sampler chose.
    model.cuda_graphs = True  # On a GPU, each chunk of decoding is one CUDA graph.
    model.triton_gemm = False  # Let XLA try Triton beside cuBLAS for each product, as it compiles.

    mesh = config.mesh = ConfigDict()  # The sizes multiply to the device count; -1 takes the rest.
    mesh.data = -1  # Devices that split only the rows. -1 takes those that the others leave.
    mesh.fsdp = 1  # Devices that split the rows, the weights and the optimiser's state.
    mesh.tensor = 1  # Devices that split the heads, the MLP and the vocabulary.
    mesh.sampler_devices = 0  # So many more are the sampler's own, and sample during the update.

    data = config.data = ConfigDict()
    # A generator, a benchmark, reasoning_gym:NAME, a hub id, a folder, files, or a list of rows.
    # Or a mixture: a dictionary from each source's name to its settings.
    data.train = FieldReference("word_problems_easy", object)
    # Empty uses data.train: its eval split, or up to half of a file. Commas list several sets.
    data.eval = FieldReference("", object)
    data.train_size = 0  # Use only the first so many tasks. 0 is all, or 4096 generated ones.
    data.eval_size = 128  # The most held-out tasks. 0 turns evaluation off.
    data.subset = ""  # Of a data set. Empty takes "main" or its default. Or write NAME:SUBSET.
    data.encoding = ""  # Of text files with no byte-order mark, such as cp1250. Empty is UTF-8.
    data.train_split = "train"  # The split of a data set that is trained on.
    data.eval_split = "test"  # The split of a data set that is held out.
    data.question_column = ""  # Empty looks for question, problem or prompt. Commas join several.
    data.answer_column = ""  # Empty looks for answer, gold, target, final_answer, then solution.
    data.image_column = ""  # Empty looks for image or images. Commas list several; none shows none.
    data.system_prompt = ""  # Empty leaves it to the chat template.
    data.chat_template = True  # False gives the model a prompt's bare text, as a base model wants.
    data.thinking = "auto"  # on or off sets the template's enable_thinking.
    data.date = "2024-07-26"  # What a chat template takes for today, so prompts never change.
    data.max_prompt_tokens = 1024  # A task with a longer prompt is refused.
    data.skip_long_prompts = False  # Skip and count such tasks, instead of refusing the run.
    # The most tokens that one picture may take. 0 leaves it to the model's image processor, which
    # gives SmolVLM up to 17 tiles of 64.
    data.max_image_tokens = 0

    rollout = config.rollout = ConfigDict()
    rollout.prompts = 4  # Tasks in each step.
    rollout.group_size = 8  # Rollouts of each task, which are compared with each other.
    rollout.advantage = _plugin("grpo")  # grpo, rloo, reinforce, or your own function.
    rollout.normalize_std = True  # Divide advantages by the deviation of their group's rewards.
    rollout.whiten = False  # Standardise the advantages over all of a step's tokens.
    # Steps by which sampling may run ahead, so that no slot waits for a batch's longest rollout.
    rollout.max_staleness = 0
    rollout.max_episodes = 0  # In flight on each host. 0 is all that staleness allows.
    rollout.max_turns = 8  # Replies to an `env` in one episode.
    rollout.keep = 256  # The most of a step's rollouts that are written to rollouts/. 0 is none.
    rollout.dynamic_rounds = 0  # Drop groups of equal rewards, and sample up to so many rounds.
    # This share of a step's tasks repeat those whose last group had the most spread. 0 is off.
    rollout.curriculum = 0.0
    rollout.overlong_buffer = 0  # A penalty grows over so many tokens before the limit. 0 is off.
    rollout.overlong_factor = 1.0  # The length penalty of a reply that reaches the limit.
    rollout.mask_truncated = False  # Train on no reply that ran out of tokens.
    rollout.agent = False  # Each rollout is a whole episode of the agent, with its tools.
    rollout.shuffle_rewards = False  # The control: permute the rewards within each group.

    sampling = config.sampling = ConfigDict()
    sampling.max_new_tokens = 256  # The most tokens in a reply.
    sampling.min_new_tokens = 0  # Neither an end token nor a stop string ends a shorter reply.
    sampling.temperature = 1.0  # The logits are divided by it. 0 is greedy.
    sampling.top_k = 0  # Draw from only so many of the likeliest tokens. 0 is off.
    sampling.top_p = 1.0  # Draw from the likeliest tokens that hold so much probability. 1 is off.
    sampling.stop = ()  # Strings that end a reply's answer. Its reasoning goes on past them.
    sampling.slots = 64  # Replies decoded at a time in training and evaluation, of episodes too.
    sampling.cache_tokens = 0  # The most in the KV cache, a server's too. 0 is 40% of the memory.
    # on decodes from a copy of the layers, unstacked and with their projections joined. auto does
    # so on a GPU or a CPU, if the copy takes at most a quarter of the memory.
    sampling.unroll = "auto"
    sampling.overlap = "auto"  # on queues a chunk before it reads the last. auto is off on a CPU.

    loss = config.loss = ConfigDict()
    loss.aggregation = "seq_mean"  # seq_mean, token_mean, fixed_norm or token_sum.
    # clip is per token, seq_clip per reply. Against the sampler's log-probs, window drops the
    # tokens outside the clip range and none keeps all. likelihood is supervised, and cispo
    # caps the ratio but keeps every token's gradient.
    loss.ratio = "clip"
    loss.function = _plugin("")  # In place of loss.ratio: one of those, or your own.
    loss.clip_low = 0.2  # The ratio is clipped from below at 1 minus this.
    loss.clip_high = 0.2  # The ratio is clipped from above at 1 plus this.
    loss.kl_coef = 0.04  # The weight of the KL to the starting model.
    loss.log_kl = True  # Measure the KL even if kl_coef is 0, which costs a forward pass.
    loss.tis_cap = 0.0  # Truncated importance sampling; 2 is usual. 0 is off.
    loss.old_logp = "trainer"  # sampler takes the ratio against the recorded log-probs instead.

    optimizer = config.optimizer = ConfigDict()
    optimizer.name = _plugin("adamw")  # adamw, muon, adafactor, sgd, or your own.
    optimizer.learning_rate = 1e-6  # Before the warm-up and the decay scale it.
    optimizer.warmup_steps = 0  # The rate rises linearly over so many updates.
    optimizer.decay_steps = 0  # A cosine to zero over so many updates. 0 keeps the rate constant.
    optimizer.b1 = 0.9  # The decay of Adam's mean gradient.
    optimizer.b2 = 0.999  # The decay of Adam's mean squared gradient.
    optimizer.eps = 1e-8  # Added to Adam's denominator.
    optimizer.momentum = 0.0  # For sgd, adafactor and muon. 0 is none, but for muon it is 0.95.
    optimizer.weight_decay = 0.0  # Each update shrinks the weights by this times the rate.
    optimizer.max_grad_norm = 1.0  # A gradient of a larger norm is scaled down to it. 0 is off.
    optimizer.max_skipped = 5  # Stop after so many steps in a row with a non-finite gradient.

    train = config.train = ConfigDict()
    train.epochs = 1  # Passes over each step's samples.
    train.minibatches = 1  # Updates in each pass. Nothing is clipped unless there are several.
    train.microbatch_rows = 1  # Packed rows for each data shard. It never changes the gradient.
    train.min_row_tokens = 256  # The length of rows is chosen for each batch, from here up.
    train.max_row_tokens = 16_384  # A larger group is split, and its prompt computed again.
    train.logit_chunk = 256  # Positions of a row whose logits exist at a time.
    # The run stops if the sampler's and the trainer's log-probs of fresh tokens are further apart
    # than this on average. 0 is 0.005 in float32 and 0.15 in bfloat16.
    train.max_logp_gap = 0.0

    evaluation = config.eval = ConfigDict()
    evaluation.every = 0  # Steps between held-out scores, besides the start and the end.
    # Early stopping: end the run after so many evaluations in a row with no new best. 0 is off.
    evaluation.patience = 0
    evaluation.min_gain = 0.0  # For eval.patience, a new best must be better by more than this.
    evaluation.samples = 1  # Replies to each held-out task. More give pass@k.
    evaluation.temperature = 0.0  # Of held-out replies. 0 is greedy.
    evaluation.max_new_tokens = 0  # In a held-out reply of weights. 0 is sampling.max_new_tokens.
    # A run of the same model and tasks, such as another seed. Its score at step 0 is this one's.
    evaluation.before_from = ""
    evaluation.reward = _plugin("")  # Scores held-out tasks in place of `reward`.
    # A reply counts as right from this reward up. If you set it, the held-out figure is the share
    # of right replies, and not the mean reward.
    evaluation.pass_reward = FieldReference(DefaultNumber(1.0), float)

    checkpoint = config.checkpoint = ConfigDict()
    checkpoint.every = 10  # Steps between checkpoints, besides the end.
    checkpoint.keep = 2  # Only so many of the newest checkpoints are kept.

    release = config.release = ConfigDict()
    # Steps between releases, besides the start and the end. A server releases every update.
    release.every = 0
    release.keep_best = True  # Also release the step that has the best held-out figure so far.
    release.keep = 0  # Under `serve`, only so many of the newest keep their tensors. 0 is all.

    wandb = config.wandb = ConfigDict()  # Its own WANDB_* variables set the rest.
    wandb.project = ""  # Also draw the curves in this project of Weights & Biases.

    openenv = config.openenv = ConfigDict()  # For env=openenv.
    openenv.url = ""  # The address of the OpenEnv server.
    openenv.action_field = ""  # The field that takes the reply. Empty reads the reply as JSON.
    openenv.observation_field = ""  # The field to show the model. Empty shows all, as JSON.

    _add_serving(config)
    _add_online_learning(config)
    _add_agent(config)
    _add_search(config)
    _add_two_loops(config)
    for recipe in SHIPPED_RECIPES.values():
        add_keys(config, recipe.keys)
    return config.lock()


def _add_serving(config: ConfigDict) -> None:
    server = config.server = ConfigDict()
    server.host = "127.0.0.1"  # Any but a loopback address needs a token in $REEF_TOKEN.
    server.port = 8900  # The port to listen on. 0 takes a free one.
    server.slots = 16  # As sampling.slots, for a served or frozen model: a search's or a judge's.
    # Tokens of a prompt and its reply. 0, as in the configs that serve, follows the model and the
    # memory. A run's is fixed, so that its results do not depend on the machine.
    server.context = 4096
    server.prefill_tokens = 128  # Of a prompt, computed between two chunks of decoding.
    server.max_requests = 256  # The most that may be running and waiting together.
    server.max_body_bytes = 64 << 20  # A larger request is refused.
    server.max_scenarios = 32  # The most scenarios, each of which has its own releases.
    server.create_scenarios = True  # Whether a chat or a report may name a new scenario.

    endpoint = config.endpoint = ConfigDict()
    endpoint.url = ""  # An OpenAI-compatible server, in place of model.name. `serve` proxies it.
    endpoint.model = ""  # The name to ask it for. Empty passes on the client's.
    endpoint.key_variable = ""  # The environment variable that holds its key.
    # A JSON object of more fields for each request. A null leaves that field out.
    endpoint.extra_body = ""
    endpoint.timeout = 600.0  # Seconds of silence from the URL.
    endpoint.attempts = 4  # Tries of an agent's, judge's or student's call, if a fault may pass.

    records = config.records = ConfigDict()
    records.keep_days = 0.0  # The content of older records is deleted. 0 keeps it for ever.
    records.store_all = False  # Also store the chats whose request says store=false.

    harness = config.harness = ConfigDict()
    harness.folder = ""  # The agent's files. A new scenario delivers them at /reef/harness.


def _add_online_learning(config: ConfigDict) -> None:
    online = config.online = ConfigDict()
    online.batch_size = 16  # Judged turns for each update.
    online.max_staleness = 0  # Releases that may have been served since a turn was sampled.
    online.max_tokens = 4096  # A longer turn is not trained on.
    online.session_ttl = 900.0  # Seconds that a turn waits for the message after it.
    online.max_sessions = 4096  # Turns that may wait, in each scenario.

    judge = config.judge = ConfigDict()
    judge.mode = "labels"  # labels compares the logits of Yes and No; votes has it write.
    judge.rubric = ""  # For reward=judge: what a good reply is, in your words.
    judge.examples = ""  # For labels: lines of {"text", "reward"}. Empty takes the built-in ones.
    judge.shown = 6  # So many examples go in the prompt. The others fit the threshold.
    judge.min_accuracy = 0.75  # A judge that gets a smaller share of those right is refused.
    judge.margin = 0.1  # Neutral within this of the threshold, where typical scores are 1 and -1.
    judge.votes = 3  # Samples of each question, for votes and for hints.
    judge.hints = 0  # The most hints to keep for a turn. 0 asks for none.
    judge.quote = False  # A message that rejects a turn is also a hint for it, word for word.
    judge.temperature = 0.6  # Of the judge's votes and hints.
    judge.max_new_tokens = 512  # The most tokens in a vote or a hint.
    judge.timeout = 120.0  # Seconds for one round of votes.
    judge.url = ""  # An OpenAI-compatible server that votes and hints, in place of the base model.
    judge.model = ""  # A hub id or a folder; with a URL, the name to ask it for.
    judge.key_variable = ""  # The environment variable that holds the key of judge.url.
    judge.extra_body = ""  # As endpoint.extra_body, for judge.url.

    gate = config.gate = ConfigDict()  # It scores new weights or new files against the head.
    # always, net_win, mean, no_regression, floor, paired or sequential. auto is the recipe's own.
    gate.policy = "auto"
    gate.margin = 0.0  # What net_win or mean must exceed. Below 0 it lets ties through.
    gate.floor = 1.0  # For gate.policy=floor, the mean score that each task must reach.
    gate.alpha = 0.05  # The significance level of paired and sequential.
    gate.faults = "drop"  # An unscored reply drops its pair; with lose, it loses.
    gate.baseline = "head"  # head, or first, which stops small losses from adding up.

    homework = config.homework = ConfigDict()  # `steps` counts its sessions.
    homework.problems = "reference"  # reef's 72 rows of GSM8K's test split, or in_order.
    # What the student says before the problem, unless that is in a file.
    homework.opening = (
        "Hey, I need help with my homework. Can you solve this problem and show me the steps?"
    )
    homework.in_file = False  # Put the problem in a file, for the agent's tools to read.
    homework.max_replies = 8  # In a session. The student still reacts to the last.
    homework.parallel = 1  # Sessions at a time. Their first replies all come from one release.
    homework.student_url = ""  # An OpenAI-compatible server. Empty takes the scripted student.
    homework.student_model = ""  # The name to ask the student's server for.
    homework.student_key_variable = ""  # The environment variable that holds that server's key.
    homework.student_extra_body = ""  # As endpoint.extra_body, for the student's server.


def _add_agent(config: ConfigDict) -> None:
    agent = config.agent = ConfigDict()
    # What the agent may call. run_tests may be added, for programming tasks, and so may functions
    # of your own.
    agent.tools = (
        *("read_file", "write_file", "list_files", "search_files"),
        *("shell", "python", "read_skill"),
    )
    agent.tool_format = "native"  # text also takes a fenced block of code for a call.
    agent.inline_skills = False  # Put skills whole in the prompt, for a model that opens none.
    agent.max_steps = 12  # Calls of the model in an episode. With an env, 12 is max_turns if more.
    agent.timeout = 600.0  # Seconds for an episode, besides its waiting for the model.
    # An outside agent's arguments, in place of ours. They may use {prompt}, {root}, {url}, {model}.
    agent.command = ()
    # An outside agent's environment, as NAME=VALUE. It may use what agent.command may, and {key}.
    agent.variables = ()
    agent.folders = ()  # More that an outside agent may read, such as its interpreter's.
    agent.rules_file = "AGENTS.md"  # What an outside agent calls rules.md, under {root}.

    sandbox = config.sandbox = ConfigDict()  # The limits are for each command.
    sandbox.isolation = "bubblewrap"  # none gives a model's code all of your rights.
    sandbox.seconds = 60.0  # A command is ended after so long.
    sandbox.memory_mb = 2048  # The memory that a command may use.
    sandbox.output_bytes = 1 << 20  # The most output that is taken from a command.
    sandbox.file_mb = 256  # The size of each file that a command writes.
    sandbox.processes = 64  # The most that a command may have. Threads count too.
    sandbox.packages = ""  # A folder of `pip install --target`, which its Python may import.
    sandbox.parallel = 0  # Programs verified at a time. 0 is one for each core.


def _add_search(config: ConfigDict) -> None:
    search = config.search = ConfigDict()
    search.batch_size = 8  # Training tasks in a step. Under `serve`, the reports that start one.
    search.select_size = 32  # Training tasks set aside to rank candidates.
    search.repeats = 1  # Episodes for each task that ranks candidates.
    search.budget = 0  # Start no step after so many episodes. 0 leaves it to `steps`.
    search.max_rejections = 0  # Stop after so many steps in a row without a release. 0 is off.
    search.reuse_scores = True  # False has the gate run the head again beside each candidate.
    search.recheck_every = 0  # In steps: go back if the release before now beats the head.
    search.parallel = 16  # Episodes at a time.
    search.scorer_timeout = 600.0  # Seconds. The lower of this and reward_timeout holds.
    # The kinds of file that a search may write.
    search.kinds = (
        "rules",
        "skill",
        "skill file",
        "command",
        "config",
        "code",
        "loop",
    )
    search.review_kinds = ("code",)  # A change to these waits for a person, as loop.py always does.
    search.trigger = "hybrid"  # Under `serve`: auto takes reports, manual requests, hybrid both.
    search.frozen = False  # The control: run each step's training tasks, and propose nothing.

    proposer = config.proposer = ConfigDict()  # With no model and no URL, the policy proposes.
    proposer.model = ""  # A hub id or a folder; with a URL, the name to ask it for.
    proposer.url = ""  # An OpenAI-compatible server that proposes.
    proposer.key_variable = ""  # The environment variable that holds the key of proposer.url.
    proposer.extra_body = ""  # As endpoint.extra_body, for proposer.url.
    proposer.timeout = 600.0  # Seconds of silence from the URL.
    # schema holds the JSON to its schema, by constrained decoding. interview asks for one field at
    # a time, which suits the smallest models.
    proposer.format = "json"
    proposer.temperature = 0.7  # Of the proposer's replies.
    proposer.max_new_tokens = 8192  # The most tokens in a reply of the proposer.
    proposer.max_calls = 0  # Calls of the proposer in a step. 0 is no limit.
    proposer.context = 16_384  # Tokens of a prompt and its reply, for a local proposer.model.
    proposer.slots = 4  # As sampling.slots, for a local proposer.model.
    proposer.agent_steps = 200  # Calls of the model by a proposer that works through tools.
    proposer.agent_timeout = 2400.0  # Seconds for a proposer that works through tools.


def _add_two_loops(config: ConfigDict) -> None:
    two_loops = config.two_loops = ConfigDict()  # `recipe` trains, and `steps` caps each loop.
    two_loops.harness_recipe = _plugin("gepa")  # The recipe that searches over the harness.
    two_loops.arms = ("harness", "weights", "both")  # Those that run, besides the frozen one.
    two_loops.prompt = ""  # Rules of your own, which one more arm is given without any search.
    two_loops.budget = 1024  # Rollouts for each arm.
    two_loops.rounds = 2  # Each ends with a sealed score. In `both`, each loop has a turn in it.
    two_loops.other = ""  # Tasks of another family, to show forgetting. Empty is off.
    two_loops.other_size = 128  # The most tasks of two_loops.other that are scored.
