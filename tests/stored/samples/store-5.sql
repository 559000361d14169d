BEGIN TRANSACTION;
CREATE TABLE attempts (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "attempts" VALUES('run/1.0','bdd9fb7ef2','{"state": "correct", "detail": "", "source": "636fd3aa5c16d76f8ad95ce3", "ms": 0.25, "parameters": {}, "feedback": {}, "bottleneck": null, "id": "run/1.0", "task": "bdd9fb7ef2", "run": "run", "language": "triton", "origin": "model", "parent": null, "round": 0, "direction": null, "skills": [], "plan": "", "tokens": 0, "is_study": false}',237661416);
CREATE TABLE calls (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "calls" VALUES('00000000000000000000000000000000','run','{"label": "run/1.0", "role": "writer", "model": "a/b", "system": "Write.", "prompt": "A task.", "temperature": 0.7, "reply_limit": 100, "outcome": "answered", "error": "", "reply": "A reply.", "finish_reason": "stop", "answered_by": "", "requests": 1, "prompt_tokens": 30, "reply_tokens": 12, "estimated_tokens": 0, "cost": null, "seconds": 0.0, "time": 0.0, "id": "00000000000000000000000000000000"}',1126229966);
CREATE TABLE examples (
    region TEXT, machine TEXT, candidate TEXT, ms REAL, features TEXT, checksum INTEGER,
    PRIMARY KEY (region, machine, candidate));
INSERT INTO "examples" VALUES('a region','a machine','warps(8)',0.5,'{"rows": 3.0}',730112682);
CREATE TABLE forecasts (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "forecasts" VALUES('run/1.0','bdd9fb7ef2','{"attempt": "run/1.0", "batch": "run/1", "model": "a/b", "parent_ms": 0.5, "tokens": 42, "answer": "sure", "probabilities": [0, 0, 0, 0, 0, 0.5, 0.5, 0], "raw_sum": 1.0, "decision": "shortlisted"}',3281944877);
CREATE TABLE outside (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "outside" VALUES('Profiled/layer.py','Profiled','{"name": "layer", "path": "layer.py", "files": {"layer.py": "0000000000000000000000000000000000000000000000000000000000000000"}, "device": "cpu", "tf32": null, "options": {"budget": 1.0}, "tasks": ["bdd9fb7ef2"], "time": 0.0}',2944614568);
INSERT INTO "outside" VALUES('Handout/bdd9fb7ef2','Handout','{"parent": "run/1.0", "language": "triton", "skills": ["kept"], "round": 1}',2641080323);
CREATE TABLE readings (
    machine TEXT, name TEXT, record TEXT, checksum INTEGER, PRIMARY KEY (machine, name));
INSERT INTO "readings" VALUES('a machine','copy','{"value":3.0}',2975798619);
CREATE TABLE searches (
    region TEXT, machine TEXT, seconds REAL, finished INTEGER, checksum INTEGER, PRIMARY KEY (region, machine));
INSERT INTO "searches" VALUES('a region','a machine',2.0,1,2177249843);
CREATE TABLE skills (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "skills" VALUES('kept','reuse','{"name": "kept", "description": "A sample.", "direction": "reuse", "body": "Its body.", "tags": [], "scope": {"operations": [], "languages": [], "least_capability": 0, "most_capability": null, "dtypes": []}, "preconditions": {"data_types": "No requirement.", "layout": "No requirement.", "storage": "No requirement.", "pipeline": "No requirement.", "hardware": "No requirement."}, "status": "verified", "provenance": "", "effect": null, "attempts": [], "prerequisites": [], "version": 1, "confirmed_on": [], "failed_on": []}',3947283739);
CREATE TABLE sources (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "sources" VALUES('636fd3aa5c16d76f8ad95ce3','','{"text": "import torch\nimport triton\nimport triton.language as tl\n\nBLOCK = 1024\nPARAMETERS = {\"BLOCK\": [512, 1024]}\n\n\n@triton.jit\ndef kernel(x, weight, y, count, BLOCK: tl.constexpr):\n    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)\n    value = tl.load(x + at, at < count) * tl.load(weight + at, at < count) + 1\n    tl.store(y + at, tl.where(value < 0, 0, value), at < count)\n\n\ndef run(x, weight):\n    y = torch.empty_like(x)\n    kernel[(triton.cdiv(x.numel(), BLOCK),)](x, weight, y, x.numel(), BLOCK=BLOCK)\n    return (y,)\n"}',2792805376);
CREATE TABLE tasks (name TEXT PRIMARY KEY, owner TEXT, record TEXT, checksum INTEGER);
INSERT INTO "tasks" VALUES('bdd9fb7ef2','000000000000000000000000','{"key": "000000000000000000000000", "name": "relu_000000", "operations": ["mul", "add", "relu"], "region": {"reference": "def reference(x, weight):\n    return (torch.relu(x * weight + 1),)\n", "inputs": {"x": {"shape": [9, 200], "strides": [200, 1], "dtype": "float32"}, "weight": {"shape": [9, 200], "strides": [200, 1], "dtype": "float32"}}, "outputs": [{"shape": [9, 200], "strides": [200, 1], "dtype": "float32"}], "sampling": {}, "device": "cpu", "threads": 1, "settings": {"matmul_tf32": false, "conv_tf32": false, "cudnn_benchmark": false}}, "uses": 1, "card": "a CPU", "capability": 0, "device_time": false, "floor_ms": 0.1, "bound": "memory", "moved_bytes": 21600, "flops": 0, "best": {"name": "library", "launcher": "def library(x, weight):\n    return (torch.relu(x * weight + 1),)\n", "kernels": [], "packed": null, "packed_input": null}, "best_name": "library", "best_ms": 1.0, "start": "import torch\n\n\ndef run(x, weight):\n    return (torch.relu(x * weight + 1),)\n", "start_ms": 1.0, "feedback": {"static": "the start''s static report", "profile": "the start''s profile report"}, "bottleneck": "memory", "most_bytes": null}',452774079);
CREATE TABLE trials (
    region TEXT, machine TEXT, candidate TEXT, outcome TEXT, ms REAL, peak_bytes INTEGER,
    detail TEXT, checksum INTEGER, PRIMARY KEY (region, machine, candidate));
INSERT INTO "trials" VALUES('a region','a machine','warps(8)','verified',0.5,64,'',1152551990);
CREATE INDEX tasks_by_owner ON tasks (owner);
CREATE INDEX sources_by_owner ON sources (owner);
CREATE INDEX attempts_by_owner ON attempts (owner);
CREATE INDEX skills_by_owner ON skills (owner);
CREATE INDEX forecasts_by_owner ON forecasts (owner);
CREATE INDEX calls_by_owner ON calls (owner);
CREATE INDEX outside_by_owner ON outside (owner);
COMMIT;
PRAGMA user_version = 5;
