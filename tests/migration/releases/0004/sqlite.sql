BEGIN TRANSACTION;
CREATE TABLE batches (
	id TEXT NOT NULL, 
	name TEXT, 
	"key" TEXT, 
	created_at DATETIME NOT NULL, 
	staged_until DATETIME, layout TEXT, 
	CONSTRAINT pk_batches PRIMARY KEY (id), 
	CONSTRAINT uq_batches_name UNIQUE (name), 
	CONSTRAINT uq_batches_key UNIQUE ("key")
);
INSERT INTO "batches" VALUES('batch_06638ff74f15a5e6d59a','finished',NULL,'2026-12-26 21:17:20.893',NULL,'{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO "batches" VALUES('batch_06638ff75acc80e0ad6f','table',NULL,'2026-12-26 21:17:21.661',NULL,'{"columns":{"id":"string","text":"string","place":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO "batches" VALUES('batch_06638ff79271825b3229','local','run:f9c95f34397c5495a712df11c42eb304b0e75c9d9989d650e33e968a1a4b6dc7','2026-12-26 21:17:25.308',NULL,'{"columns":{"prompt":"string","seed":"integer","logit_bias":"string","max_tokens":"integer"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO "batches" VALUES('batch_06638ff7a0e8ac465ed6','checkpointed',NULL,'2026-12-26 21:17:26.255',NULL,'{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
INSERT INTO "batches" VALUES('batch_06638ff7c052fd4ca815','queued',NULL,'2026-12-26 21:17:28.314',NULL,'{"columns":{"custom_id":"null","prompt":"string"},"properties":{},"arrow_schema":null,"has_logprobs":false,"source":null}');
CREATE TABLE batchmill_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT batchmill_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "batchmill_version" VALUES('0004');
CREATE TABLE checkpoints (
	job_id TEXT NOT NULL, 
	choice_index INTEGER NOT NULL, 
	token_start BIGINT NOT NULL, 
	text_end BIGINT NOT NULL, 
	prompt_tokens BIGINT DEFAULT '0' NOT NULL, 
	cached_tokens BIGINT DEFAULT '0' NOT NULL, 
	token_ids BLOB NOT NULL, 
	text BLOB NOT NULL, reasoning BLOB, reasoning_tokens BIGINT DEFAULT '0' NOT NULL, held_back BIGINT DEFAULT '0' NOT NULL, scores BLOB, finish_reason TEXT, stop_cause TEXT, 
	CONSTRAINT pk_checkpoints PRIMARY KEY (job_id, choice_index, token_start), 
	CONSTRAINT fk_checkpoints_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,0,1,21,0,X'7C000000',X'78',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,1,2,21,0,X'7B000000',X'77',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,2,3,21,0,X'7D000000',X'79',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,3,4,21,0,X'7D000000',X'79',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,4,5,21,0,X'7B000000',X'77',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff79271825b3229_000000000',0,5,6,21,0,X'7E000000',X'7A',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,0,1,2,0,X'7C000000',X'78',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,1,2,2,0,X'7B000000',X'77',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000001',0,0,1,2,1,X'7C000000',X'78',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,2,3,2,0,X'7D000000',X'79',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000001',0,1,2,2,1,X'7C000000',X'78',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,3,4,2,0,X'7D000000',X'79',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000001',0,2,3,2,1,X'7D000000',X'79',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,4,5,2,0,X'7B000000',X'77',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000001',0,3,4,2,1,X'7E000000',X'7A',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,5,6,2,0,X'7E000000',X'7A',NULL,0,0,X'',NULL,NULL);
INSERT INTO "checkpoints" VALUES('job_06638ff7a0e8ac465ed6_000000001',0,4,5,2,1,X'7B000000',X'77',NULL,0,0,X'',NULL,NULL);
CREATE TABLE choices (
	job_id TEXT NOT NULL, 
	choice_index INTEGER NOT NULL, 
	finish_reason TEXT, 
	stop_cause TEXT, 
	prompt_tokens BIGINT DEFAULT '0' NOT NULL, 
	cached_tokens BIGINT DEFAULT '0' NOT NULL, 
	completion_tokens BIGINT DEFAULT '0' NOT NULL, 
	reasoning_tokens BIGINT DEFAULT '0' NOT NULL, 
	seed BIGINT NOT NULL, 
	text TEXT NOT NULL, 
	exact_text BLOB, 
	reasoning TEXT, 
	logprobs TEXT, 
	token_ids BLOB NOT NULL, exact_reasoning BLOB, held_back BIGINT DEFAULT '0' NOT NULL, scores BLOB, 
	CONSTRAINT pk_choices PRIMARY KEY (job_id, choice_index), 
	CONSTRAINT fk_choices_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "choices" VALUES('job_06638ff74f15a5e6d59a_000000000',0,'length','max_tokens',2,0,60,0,1,'xwyywzywxzxyxwzzxwyzwzzzwzyxxzwyxwxxxxxzzyyzwyyyzwyxzyzxyyzx',NULL,NULL,NULL,X'7C0000007B0000007D0000007D0000007B0000007E0000007D0000007B0000007C0000007E0000007C0000007D0000007C0000007B0000007E0000007E0000007C0000007B0000007D0000007E0000007B0000007E0000007E0000007E0000007B0000007E0000007D0000007C0000007C0000007E0000007B0000007D0000007C0000007B0000007C0000007C0000007C0000007C0000007C0000007E0000007E0000007D0000007D0000007E0000007B0000007D0000007D0000007D0000007E0000007B0000007D0000007C0000007E0000007D0000007E0000007C0000007D0000007D0000007E0000007C000000',NULL,0,X'');
INSERT INTO "choices" VALUES('job_06638ff74f15a5e6d59a_000000001',0,'length','max_tokens',2,1,60,0,2,'xxyzwyywyzywwwzyzxwzxwwyzwzwxxxzzyzyyyywyxxxyxxywxwxyxzwwwxw',NULL,NULL,NULL,X'7C0000007C0000007D0000007E0000007B0000007D0000007D0000007B0000007D0000007E0000007D0000007B0000007B0000007B0000007E0000007D0000007E0000007C0000007B0000007E0000007C0000007B0000007B0000007D0000007E0000007B0000007E0000007B0000007C0000007C0000007C0000007E0000007E0000007D0000007E0000007D0000007D0000007D0000007D0000007B0000007D0000007C0000007C0000007C0000007D0000007C0000007C0000007D0000007B0000007C0000007B0000007C0000007D0000007C0000007E0000007B0000007B0000007B0000007C0000007B000000',NULL,0,X'');
INSERT INTO "choices" VALUES('job_06638ff75acc80e0ad6f_000000000',0,'stop','end_token',39,0,2,0,5757243948900985,'a',NULL,NULL,NULL,X'6500000001000000',NULL,0,X'');
INSERT INTO "choices" VALUES('job_06638ff75acc80e0ad6f_000000001',0,'stop','end_token',38,12,2,0,6348762973635656,'a',NULL,NULL,NULL,X'6500000001000000',NULL,0,X'');
INSERT INTO "choices" VALUES('job_06638ff76b72ce18f12f',0,'stop','end_token',21,6,2,0,3,'a',NULL,NULL,'{"content":[{"token":"a","logprob":-7.815970093361102e-14,"bytes":[97],"top_logprobs":[]}],"refusal":null}',X'6500000001000000',NULL,0,X'0000B0A90000B0A9');
INSERT INTO "choices" VALUES('job_06638ff76b72ce18f12f',1,'stop','end_token',0,0,2,0,709048915033891,'a',NULL,NULL,'{"content":[{"token":"a","logprob":-7.815970093361102e-14,"bytes":[97],"top_logprobs":[]}],"refusal":null}',X'6500000001000000',NULL,0,X'0000B0A90000B0A9');
CREATE TABLE completion_counter (
	id INTEGER NOT NULL, 
	last BIGINT NOT NULL, 
	CONSTRAINT pk_completion_counter PRIMARY KEY (id)
);
INSERT INTO "completion_counter" VALUES(1,6);
CREATE TABLE completions (
	job_id TEXT NOT NULL, 
	number BIGINT NOT NULL, 
	batch_id TEXT, size BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_completions PRIMARY KEY (job_id), 
	CONSTRAINT fk_completions_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE, 
	CONSTRAINT uq_completions_number UNIQUE (number)
);
INSERT INTO "completions" VALUES('job_06638ff74f15a5e6d59a_000000000',1,'batch_06638ff74f15a5e6d59a',175);
INSERT INTO "completions" VALUES('job_06638ff74f15a5e6d59a_000000001',2,'batch_06638ff74f15a5e6d59a',175);
INSERT INTO "completions" VALUES('job_06638ff75acc80e0ad6f_000000002',3,'batch_06638ff75acc80e0ad6f',44);
INSERT INTO "completions" VALUES('job_06638ff75acc80e0ad6f_000000000',4,'batch_06638ff75acc80e0ad6f',146);
INSERT INTO "completions" VALUES('job_06638ff75acc80e0ad6f_000000001',5,'batch_06638ff75acc80e0ad6f',138);
INSERT INTO "completions" VALUES('job_06638ff76b72ce18f12f',6,NULL,317);
CREATE TABLE inputs (
	job_id TEXT NOT NULL, 
	position BIGINT, 
	custom_id TEXT, 
	endpoint TEXT NOT NULL, 
	seed BIGINT NOT NULL, 
	metadata TEXT, 
	prompt TEXT, 
	body TEXT NOT NULL, schema_key TEXT, cells TEXT, 
	CONSTRAINT pk_inputs PRIMARY KEY (job_id), 
	CONSTRAINT fk_inputs_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "inputs" VALUES('job_06638ff74f15a5e6d59a_000000000',0,NULL,'completion',1,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff74f15a5e6d59a_000000001',1,NULL,'completion',2,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff75acc80e0ad6f_000000000',0,'r1','chat',5757243948900985,'{"text":"Slow but tasty","place":"Oslo"}','Rate: Slow but tasty','{"messages":[{"role":"user","content":"Rate: Slow but tasty"}],"model":"m","temperature":0.0}',NULL,'{"id": "r1"}');
INSERT INTO "inputs" VALUES('job_06638ff75acc80e0ad6f_000000001',1,'r2','chat',6348762973635656,'{"text":"Très bon 中","place":"Lyon"}','Rate: Très bon 中','{"messages":[{"role":"user","content":"Rate: Très bon 中"}],"model":"m","temperature":0.0}',NULL,'{"id": "r2"}');
INSERT INTO "inputs" VALUES('job_06638ff75acc80e0ad6f_000000002',2,'r3','chat',0,NULL,NULL,'{}',NULL,'{"id": "r3", "text": "too", "place": "many"}');
INSERT INTO "inputs" VALUES('job_06638ff76b72ce18f12f',NULL,NULL,'chat',3,NULL,'Hi','{"messages":[{"role":"user","content":"Hi"}],"model":"m","max_tokens":2,"n":2,"seed":3,"logprobs":true}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff79271825b3229_000000000',0,'1','chat',1,NULL,'Go','{"messages":[{"role":"user","content":"Go"}],"model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,'{"prompt": "Go", "seed": 1, "logit_bias": {"123": 100, "124": 100, "125": 100, "126": 100}, "max_tokens": 60}');
INSERT INTO "inputs" VALUES('job_06638ff7a0e8ac465ed6_000000000',0,NULL,'completion',1,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff7a0e8ac465ed6_000000001',1,NULL,'completion',2,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff7c052fd4ca815_000000000',0,NULL,'completion',1,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":1,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
INSERT INTO "inputs" VALUES('job_06638ff7c052fd4ca815_000000001',1,NULL,'completion',2,NULL,'Go','{"prompt":"Go","model":"m","max_tokens":60,"seed":2,"logit_bias":{"123":100.0,"124":100.0,"125":100.0,"126":100.0}}',NULL,NULL);
CREATE TABLE jobs (
	id TEXT NOT NULL, 
	lane_id INTEGER NOT NULL, 
	sort_key BLOB NOT NULL, 
	status TEXT NOT NULL, 
	attempts INTEGER DEFAULT '0' NOT NULL, 
	strikes INTEGER DEFAULT '0' NOT NULL, 
	worker TEXT, 
	model_fingerprint TEXT, 
	error_code TEXT, 
	error TEXT, 
	created_at DATETIME NOT NULL, 
	started_at DATETIME, 
	finished_at DATETIME, deadline DATETIME, stopping TEXT, progressed BOOLEAN DEFAULT 0 NOT NULL, restarts INTEGER DEFAULT '0' NOT NULL, budget BIGINT, size BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_jobs PRIMARY KEY (id), 
	CONSTRAINT fk_jobs_lane_id FOREIGN KEY(lane_id) REFERENCES lanes (id)
);
INSERT INTO "jobs" VALUES('job_06638ff74f15a5e6d59a_000000000',1,X'FFB7F4','succeeded',1,0,'host-4639-dcca7f','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:20.898000','2026-12-26 21:17:20.936','2026-12-26 21:17:20.973',NULL,NULL,0,0,NULL,115);
INSERT INTO "jobs" VALUES('job_06638ff74f15a5e6d59a_000000001',1,X'FFB7F4','succeeded',1,0,'host-4639-dcca7f','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:20.898000','2026-12-26 21:17:20.936','2026-12-26 21:17:20.982',NULL,NULL,0,0,NULL,115);
INSERT INTO "jobs" VALUES('job_06638ff75acc80e0ad6f_000000000',2,X'F3CBC75A80F60A','succeeded',1,0,'host-4639-dcca7f','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:21.664000','2026-12-26 21:17:21.693','2026-12-26 21:17:21.704',NULL,NULL,0,0,NULL,145);
INSERT INTO "jobs" VALUES('job_06638ff75acc80e0ad6f_000000001',2,X'F34AE1B509C79C','succeeded',1,0,'host-4639-dcca7f','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:21.664000','2026-12-26 21:17:21.693','2026-12-26 21:17:21.704',NULL,NULL,0,0,NULL,137);
INSERT INTO "jobs" VALUES('job_06638ff75acc80e0ad6f_000000002',2,X'','failed',0,0,NULL,NULL,'invalid_input','line 4: has 4 cells where the header has 3; a cell that holds '','' or a line break needs quotes around it','2026-12-26 21:17:21.664000',NULL,'2026-12-26 21:17:21.664000',NULL,NULL,0,0,NULL,46);
INSERT INTO "jobs" VALUES('job_06638ff76b72ce18f12f',3,X'','succeeded',1,0,'host-4639-dcca7f','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:22.753000','2026-12-26 21:17:22.761','2026-12-26 21:17:22.770',NULL,NULL,0,0,NULL,103);
INSERT INTO "jobs" VALUES('job_06638ff79271825b3229_000000000',4,X'FF4B40','queued',1,0,NULL,'fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:25.312000','2026-12-26 21:17:25.337',NULL,NULL,NULL,1,0,NULL,254);
INSERT INTO "jobs" VALUES('job_06638ff7a0e8ac465ed6_000000000',5,X'FFB7F4','running',1,0,'host-4677-b75ee6','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:26.257000','2026-12-26 21:17:27.645',NULL,NULL,NULL,1,0,NULL,115);
INSERT INTO "jobs" VALUES('job_06638ff7a0e8ac465ed6_000000001',5,X'FFB7F4','running',1,0,'host-4677-b75ee6','fp_6cfd057e32cbd559',NULL,NULL,'2026-12-26 21:17:26.257000','2026-12-26 21:17:27.645',NULL,NULL,NULL,1,0,NULL,115);
INSERT INTO "jobs" VALUES('job_06638ff7c052fd4ca815_000000000',6,X'FFB7F4','queued',0,0,NULL,NULL,NULL,NULL,'2026-12-26 21:17:28.315000',NULL,NULL,NULL,NULL,0,0,NULL,115);
INSERT INTO "jobs" VALUES('job_06638ff7c052fd4ca815_000000001',6,X'FFB7F4','queued',0,0,NULL,NULL,NULL,NULL,'2026-12-26 21:17:28.315000',NULL,NULL,NULL,NULL,0,0,NULL,115);
CREATE TABLE lanes (
	id INTEGER NOT NULL, 
	batch_id TEXT, 
	model TEXT NOT NULL, 
	priority INTEGER NOT NULL, 
	queued BIGINT DEFAULT '0' NOT NULL, 
	running BIGINT DEFAULT '0' NOT NULL, 
	succeeded BIGINT DEFAULT '0' NOT NULL, 
	failed BIGINT DEFAULT '0' NOT NULL, 
	cancelled BIGINT DEFAULT '0' NOT NULL, 
	expired BIGINT DEFAULT '0' NOT NULL, 
	prompt_tokens BIGINT DEFAULT '0' NOT NULL, 
	cached_tokens BIGINT DEFAULT '0' NOT NULL, 
	completion_tokens BIGINT DEFAULT '0' NOT NULL, 
	reasoning_tokens BIGINT DEFAULT '0' NOT NULL, 
	finish_stop BIGINT DEFAULT '0' NOT NULL, 
	finish_length BIGINT DEFAULT '0' NOT NULL, private BOOLEAN DEFAULT 0 NOT NULL, closed_until DATETIME, 
	CONSTRAINT pk_lanes PRIMARY KEY (id), 
	CONSTRAINT fk_lanes_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE
);
INSERT INTO "lanes" VALUES(1,'batch_06638ff74f15a5e6d59a','m',0,0,0,2,0,0,0,4,1,120,0,0,2,0,NULL);
INSERT INTO "lanes" VALUES(2,'batch_06638ff75acc80e0ad6f','m',0,0,0,2,1,0,0,77,12,4,0,2,0,0,NULL);
INSERT INTO "lanes" VALUES(3,NULL,'m',0,0,0,1,0,0,0,21,6,4,0,2,0,0,NULL);
INSERT INTO "lanes" VALUES(4,'batch_06638ff79271825b3229','m',0,1,0,0,0,0,0,0,0,0,0,0,0,1,NULL);
INSERT INTO "lanes" VALUES(5,'batch_06638ff7a0e8ac465ed6','m',0,0,2,0,0,0,0,0,0,0,0,0,0,0,NULL);
INSERT INTO "lanes" VALUES(6,'batch_06638ff7c052fd4ca815','m',5,2,0,0,0,0,0,0,0,0,0,0,0,0,NULL);
CREATE TABLE receipts (
	"key" TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	job_id TEXT, 
	batch_id TEXT, 
	CONSTRAINT pk_receipts PRIMARY KEY ("key"), 
	CONSTRAINT uq_receipts_job_id UNIQUE (job_id), 
	CONSTRAINT fk_receipts_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE, 
	CONSTRAINT uq_receipts_batch_id UNIQUE (batch_id), 
	CONSTRAINT fk_receipts_batch_id FOREIGN KEY(batch_id) REFERENCES batches (id) ON DELETE CASCADE
);
INSERT INTO "receipts" VALUES('t','5cb7dc8393eab47015361bd530a9a10e871e99e4342269d9fc263e04da1be427',NULL,'batch_06638ff75acc80e0ad6f');
CREATE TABLE workers (
	id TEXT NOT NULL, 
	model TEXT NOT NULL, 
	model_fingerprint TEXT NOT NULL, 
	batch_id TEXT, 
	host TEXT NOT NULL, 
	device TEXT NOT NULL, 
	last_seen_at DATETIME NOT NULL, 
	lease_expires_at DATETIME NOT NULL, joined_at DATETIME, process TEXT DEFAULT 'unknown' NOT NULL, parallel BIGINT DEFAULT '0' NOT NULL, capacity BIGINT DEFAULT '0' NOT NULL, held BIGINT DEFAULT '0' NOT NULL, kv_used BIGINT DEFAULT '0' NOT NULL, kv_size BIGINT DEFAULT '0' NOT NULL, tokens_per_second FLOAT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_workers PRIMARY KEY (id)
);
INSERT INTO "workers" VALUES('host-4677-b75ee6','m','fp_6cfd057e32cbd559',NULL,'host','CPU','2026-12-26 21:17:28.022','2026-12-26 21:17:28.022','2026-12-26 21:17:27.611','elsewhere',64,97,2,6,65536,1.01868589181742077445e+01);
CREATE INDEX ix_batches_staged ON batches (staged_until) WHERE staged_until IS NOT NULL;
CREATE INDEX ix_lanes_batch ON lanes (batch_id);
CREATE INDEX ix_lanes_waiting ON lanes (model) WHERE queued > 0;
CREATE UNIQUE INDEX ix_lanes_shared ON lanes (model, priority) WHERE batch_id IS NULL;
CREATE INDEX ix_jobs_lane ON jobs (lane_id);
CREATE INDEX ix_jobs_queued ON jobs (lane_id, sort_key, id) WHERE status = 'queued';
CREATE INDEX ix_jobs_running ON jobs (worker) WHERE status = 'running';
CREATE INDEX ix_completions_batch ON completions (batch_id, number);
CREATE VIEW requests AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id, i.position, i.prompt, i.body AS body
        FROM 
    jobs j
    JOIN inputs i ON i.job_id = j.id
    JOIN lanes l ON l.id = j.lane_id
    LEFT JOIN batches b ON b.id = l.batch_id

        WHERE b.staged_until IS NULL;
CREATE INDEX ix_jobs_deadline ON jobs (deadline) WHERE deadline IS NOT NULL AND finished_at IS NULL;
CREATE VIEW results AS
        SELECT j.id AS job_id, l.batch_id, i.custom_id,
               COALESCE(c.choice_index, 0) AS choice_index, l.model, j.model_fingerprint, j.status,
               c.text, c.reasoning, c.finish_reason, c.stop_cause, COALESCE(c.prompt_tokens, 0) AS prompt_tokens, COALESCE(c.cached_tokens, 0) AS cached_tokens, COALESCE(c.completion_tokens, 0) AS completion_tokens, COALESCE(c.reasoning_tokens, 0) AS reasoning_tokens,
               c.logprobs AS logprobs, COALESCE(c.seed, i.seed) AS seed,
               j.error, j.attempts, j.worker, j.created_at, j.started_at, j.finished_at,
               i.metadata AS metadata, j.restarts, j.error_code
        FROM jobs j
        JOIN inputs i ON i.job_id = j.id
        JOIN lanes l ON l.id = j.lane_id
        LEFT JOIN batches b ON b.id = l.batch_id
        LEFT JOIN choices c ON c.job_id = j.id
        WHERE b.staged_until IS NULL;
CREATE VIEW batch_summary AS
        SELECT b.id AS batch_id, b.name, group_concat(l.model, ', ') AS model,
               max(l.priority) AS priority, CAST(COALESCE(sum(l.queued + l.running + l.succeeded + l.failed + l.cancelled + l.expired), 0) AS BIGINT) AS total, CAST(COALESCE(sum(l.queued), 0) AS BIGINT) AS queued, CAST(COALESCE(sum(l.running), 0) AS BIGINT) AS running, CAST(COALESCE(sum(l.succeeded), 0) AS BIGINT) AS succeeded, CAST(COALESCE(sum(l.failed), 0) AS BIGINT) AS failed, CAST(COALESCE(sum(l.cancelled), 0) AS BIGINT) AS cancelled, CAST(COALESCE(sum(l.expired), 0) AS BIGINT) AS expired, CAST(COALESCE(sum(l.prompt_tokens), 0) AS BIGINT) AS prompt_tokens, CAST(COALESCE(sum(l.cached_tokens), 0) AS BIGINT) AS cached_tokens, CAST(COALESCE(sum(l.completion_tokens), 0) AS BIGINT) AS completion_tokens, CAST(COALESCE(sum(l.reasoning_tokens), 0) AS BIGINT) AS reasoning_tokens, CAST(COALESCE(sum(l.finish_stop), 0) AS BIGINT) AS finish_stop, CAST(COALESCE(sum(l.finish_length), 0) AS BIGINT) AS finish_length, b.created_at,
               CASE WHEN sum(l.queued + l.running) = 0 THEN (
                   SELECT j.finished_at FROM completions c JOIN jobs j ON j.id = c.job_id
                   WHERE c.batch_id = b.id ORDER BY c.number DESC LIMIT 1
               ) END AS finished_at
        FROM batches b LEFT JOIN lanes l ON l.batch_id = b.id
        WHERE b.staged_until IS NULL
        GROUP BY b.id;
COMMIT;
