"""The page's Jinja templates and its style. Numbers that go into a style pass through `float`."""

PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="generator" content="frostline {{ version }}">
<title>{{ "Verified" if verdict.ok else "BREACH" }}: {{ name }}</title>
<style>{{ style }}
{% for shade in SHADES %}.m{{ loop.index0 }}{background:{{ shade }}}{% endfor %}
</style>
</head>
<body>
<header id="verdict" class="{{ 'verified' if verdict.ok else 'breached' }}"><div>
<p class="run">frostline run <b>{{ name }}</b></p>
{% if verdict.ok %}
{% set held = verdict.frozen_throughout + verdict.frozen_for_a_time %}
<h1>✓ Verified: {{ "every frozen tensor kept every bit" if held else "nothing was frozen" }}</h1>
<p>Updates {{ verdict.first_step|commas }} to {{ verdict.last_step|commas }}
{%- if verdict.resumed %}, resumed {{ verdict.resumed }} time{{ "s" * (verdict.resumed > 1) }}
{%- endif %}.
{% if not verdict.finished %}
<b class="flag">The run has not finished.</b> Later updates are shown below, but not verified.
{% endif %}
Tensors: {{ verdict.frozen_throughout }} frozen throughout
{%- if verdict.frozen_for_a_time %}, {{ verdict.frozen_for_a_time }} for part of the run
{%- endif %}; {{ verdict.moved }} changed, none while frozen. Probe: {{ verdict.probe }}.
Files: {{ verdict.files|length }} read again, all as the ledger recorded them.</p>
{% else %}
<h1>✗ BREACH: this run does not prove that its frozen tensors held</h1>
<ul>{% for breach in verdict.breaches[:8] %}<li>{{ breach }}</li>{% endfor %}</ul>
{% if verdict.breaches[8:] %}
<details><summary>and {{ verdict.breaches[8:]|length }} more</summary>
<ul>{% for breach in verdict.breaches[8:] %}<li>{{ breach }}</li>{% endfor %}</ul></details>
{% endif %}
<p>What follows is the run's own account, which may be wrong too.</p>
{% endif %}
</div></header>
<main>
{{ top }}
{% for title, body in sections.items() %}
<section><h2>{{ title }}</h2>
{{ body }}
</section>
{% endfor %}
</main>
</body>
</html>
"""

SUMMARY = """\
<div class="figures">
{% for name, figure in figures.items() %}<p><b>{{ figure }}</b> {{ name }}</p>{% endfor %}
</div>
"""

CURVES = """\
<div class="charts">
{% for chart in charts %}
<figure class="chart"><figcaption><b>{{ chart.title }}</b> <span>{{ chart.note }}</span>
{% for name, colour in chart.legend %}
<span class="key"><i style="background:{{ colour }}"></i>{{ name }}</span>
{% endfor %}
</figcaption>{{ chart.svg }}</figure>
{% endfor %}
</div>
{% if charts %}<p class="note">Across: the count of updates. A curve of many points
shows their means, and their range as a band.</p>{% endif %}
{% if turns %}
<details{{ " open" if turns|length <= 6 }}><summary>Changes of plan ({{ turns|length }})</summary>
<ul class="turns">
{% for step, verb, names in turns %}
<li>After update {{ step|commas }}, {{ verb }} <code>{{ names }}</code></li>
{% endfor %}
</ul></details>
{% endif %}
{% if others %}
<details><summary>Other scores, at the last validation ({{ others|length }})</summary><table>
{% for name, score in others.items() %}
<tr><td>{{ name }}</td><td class="n">{{ "%.4g"|format(score) }}</td></tr>
{% endfor %}
</table></details>
{% endif %}
{{ lacks|join }}
"""

MOVEMENT = """\
{% if map.decades %}
<p class="note">The distance of a layer's parameters from where they started, as a share of their
length then.
For a large layer it is an estimate, good to about 5%. Whether a layer changed is exact.</p>
{% endif %}
<div class="keys">
{% for kind in map.kinds %}
<span class="key"><i class="{{ kind }}"></i>{{ KINDS[kind] }}</span>
{% endfor %}
{% if map.decades %}
<div class="ramp"><div>{% for _ in SHADES %}<i class="m{{ loop.index0 }}"></i>{% endfor %}</div>
<div>{% for decade in map.decades %}<span>{{ decade|share }}</span>{% endfor %}</div></div>
{% endif %}
</div>
{% macro axis() %}
<div class="axis"><span>update</span><div>
{% for step, place in map.ticks %}
<span style="left:{{ place|round(2) }}%">{{ step|commas }}</span>
{% endfor %}
</div></div>
{% endmacro %}
<div id="map" class="{{ 'dense' if map.rows|length > 32 }}"
 style="--name:clamp(62px,{{ map.rows|map(attribute='name')|map('length')|max + 2 }}ch,34%)">
{{ axis() }}
<div class="rows">
{% for row in map.rows %}
{% set count, state = row.layers|length, row.layers[0].state %}
<div class="row{{ ' many' if count > 1 }}{{ ' accused' if state == 'breach' }}">
{#- #}<span title="{{ row.name }}"><bdi>{{ row.name }}</bdi></span><div>
{%- for kind, updates in row.cells %}<i class="{{ kind }}" style="flex:{{ updates }}"></i>
{%- endfor %}</div><span>
{%- if state == "breach" %}breach{% elif count > 1 %}{{ count }} layers
{%- elif row.distance is not none %}{{ row.distance|share }}
{%- elif state == "frozen" %}frozen{% endif %}</span></div>
{% endfor %}
<div class="over">{% for place in map.turns %}<i style="left:{{ place|round(2) }}%"></i>{% endfor %}
</div></div>
{{ axis() if map.rows|length > 32 }}
</div>
{{ lack }}
"""

NETWORK = """\
<div class="keys">
{% for state in STATES if state in states %}
<span class="key"><i class="{{ state }}"></i>{{ STATES[state] }}</span>
{% endfor %}
</div>
<div id="network" class="{{ 'dense' if layers|length > 48 }}">
<div class="bars">
{% for layer in layers %}
<i class="{{ layer.state }}" style="height:{{ heights[loop.index0] }}%"
 title="{{ layer.name or ROOT }} {{ layer.kind }}"></i>
{% endfor %}
</div>
<div class="band">
{% for part in stretches %}
<i class="{{ part.state }}" style="flex:{{ part.layers|length }}"></i>
{% endfor %}
</div>
{% if arcs %}
<svg viewBox="0 0 {{ 2 * layers|length }} 10" preserveAspectRatio="none" aria-hidden="true">
<path d="{{ arcs }}"/></svg>
{% endif %}
<div class="names">
{% if layers|length <= 16 %}
{% for layer in layers %}<span>{{ layer.name or ROOT }}</span>{% endfor %}
{% else %}
<b>{{ layers[0].name or ROOT }}</b><b>{{ layers[-1].name }}</b>
{% endif %}
</div></div>
<p class="note">{{ layers|length|commas }} layers.
{% if not lack %}A taller bar has more parameters. {% endif %}
{% if arcs %}An arc is a connection that passes over layers.{% endif %}</p>
{% if stretches|length <= 12 %}
<table><tr><th>layers</th><th>state</th><th class="n">{{ "parameters" if not lack }}</th></tr>
{% for part in stretches %}
<tr><td><code>{{ part.name }}</code></td>
<td class="key"><i class="{{ part.state }}"></i>{{ STATES[part.state] }}</td>
<td class="n">{{ part.parameters|commas if not lack }}</td></tr>
{% endfor %}
</table>
{% endif %}
<details><summary>Every layer</summary><table id="layers">
<tr><th>layer</th><th>kind</th><th>state</th><th class="n">{{ "parameters" if not lack }}</th></tr>
{% for layer in layers %}
<tr><td><code>{{ layer.name or ROOT }}</code></td><td>{{ layer.kind }}
{%- if layer.reads|length > 1 %} of {{ layer.reads|join(", ") }}{% endif %}</td>
<td>{{ STATES[layer.state] if layer.tensors }}</td>
<td class="n">{{ layer.parameters|commas if layer.parameters }}</td></tr>
{% endfor %}
</table></details>
{{ lack }}
"""

TIME = """\
<div class="stack">
{% for name, colour, seconds in tasks %}
<i title="{{ name }}" style="background:{{ colour }};flex:{{ (1000 * seconds / total)|round }}"></i>
{% endfor %}
</div>
<table id="time">
{% for name, colour, seconds in tasks %}
<tr><td class="key"><i style="background:{{ colour }}"></i>{{ name }}</td>
<td class="n">{{ seconds|duration }}</td>
<td class="n">{{ "%.1f"|format(100 * seconds / total) }}%</td></tr>
{% endfor %}
</table>
<p class="note">{{ total|duration }} in all, on the first process's clock.
{% if speed %}Updates took {{ "{:,.1f}".format(speed) }} samples a second.{% endif %}</p>
{{ lack }}
"""

SAMPLES = """\
<p class="note">After update {{ step|commas }}.
{% if colours %}A coloured box is a prediction, and a dashed one the truth.
Point at a box for its class and score.{% endif %}</p>
{% if colours %}
<div class="keys">
{% for name, colour in colours.items() %}
<span class="key"><i style="background:{{ colour }}"></i>{{ name }}</span>
{% endfor %}
</div>
{% endif %}
{% macro box(label, kind, is_named=false) %}
{% set left, top, width, height = label.box|map("float") %}
{% set score = " %.2f"|format(label.score) if label.score is defined else "" %}
<i class="{{ kind }}" title="{{ label.name }}{{ score }}" style="--c:{{ colours[label.name] }};
{{- 'left:%.2f%%;top:%.2f%%;'|format(100 * left, 100 * top) }}
{{- 'width:%.2f%%;height:%.2f%%'|format(100 * width, 100 * height) }}">
{%- if is_named %}<b>{{ label.name }}{{ score }}</b>{% endif %}</i>
{% endmacro %}
<div class="samples{{ ' wide' if colours or samples|rejectattr('url')|list }}">
{% for sample in samples %}
{% set truth = sample.truth|rejectattr("box", "defined")|map(attribute="name")|list %}
{% set guesses = sample.predictions|rejectattr("box", "defined")|list %}
<figure class="sample">
{% if sample.url %}
<div class="picture{{ ' coarse' if sample.picture.type == 'png' }}">
<img src="{{ sample.url }}" alt="{{ sample.source }}">
{% for label in sample.truth if label.box is defined %}{{ box(label, "true") }}{% endfor %}
{% for label in sample.predictions|reverse if label.box is defined %}
{{ box(label, "found", sample.predictions|length <= 8) }}
{%- endfor %}
</div>
{% endif %}
{% if sample.text is defined %}<blockquote>{{ sample.text }}</blockquote>{% endif %}
<figcaption>
{% if truth %}
{% set hit = guesses and guesses[0].name in truth %}
<p class="{{ 'hit' if hit else 'miss' if guesses }}">
{{- "✓" if hit else "✗" if guesses }} truth: <b>{{ truth|join(", ") }}</b></p>
{% endif %}
{% for label in guesses[:3] %}
<p class="guess" style="--p:{{ (100 * label.score|default(0)|float)|round }}%">
<span>{{ label.name }}</span>
<span>{{ "%.2f"|format(label.score) if label.score is defined }}</span></p>
{% endfor %}
{% if colours %}
<p>{{ sample.predictions|length }} found, {{ sample.truth|length }} labelled</p>
{% endif %}
<p class="note">{{ sample.source }}</p>
</figcaption></figure>
{% endfor %}
</div>
"""

FACTS = """\
<dl>
{% for name, values in facts %}
<dt>{{ name }}</dt><dd>
{% for value in values[:12] %}<code>{{ value }}</code>{% endfor %}
{% if values[12:] %}
<details><summary>and {{ values[12:]|length }} more</summary>
{% for value in values[12:] %}<code>{{ value }}</code>{% endfor %}
</details>
{% endif %}
</dd>
{% endfor %}
</dl>
"""

STYLE = """
*{box-sizing:border-box;-webkit-print-color-adjust:exact;print-color-adjust:exact}
body{margin:0;background:#f3f6f9;color:#1b2530;font:15px/1.45 system-ui,sans-serif;
 overflow-wrap:anywhere}
header>div,main{max-width:1060px;margin:auto;padding:20px}
header{color:#fff}header p{margin:6px 0 0}header .run{margin:0 0 4px;opacity:.9}
header ul{margin:10px 0;padding-left:20px}
.verified{background:#14633f}
.breached{background:#b3141c;border-bottom:12px solid;
 border-image:repeating-linear-gradient(135deg,#ffd60a 0 14px,#1b1b1b 14px 28px) 12}
.flag{background:#ffd60a;color:#1b2530;padding:1px 6px;border-radius:4px}
h1{margin:0;font-size:26px;line-height:1.2}h2{margin:0 0 10px;font-size:18px}
section,.figures p{background:#fff;border:1px solid #dfe5eb;border-radius:8px}
section{margin-top:16px;padding:18px 20px}
figure{margin:0;min-width:0}code{font:13px/1.5 ui-monospace,monospace}
.figures{display:flex;flex-wrap:wrap;gap:10px}
.figures p{flex:1 1 130px;margin:0;padding:10px 14px;color:#566270;font-size:13px}
.figures b{display:block;color:#1b2530;font-size:22px}
.note,figcaption>span{color:#566270;font-size:13px}.note{margin:8px 0}
.lack{margin:10px 0 0;padding:6px 12px;border-left:3px solid #b8c2cc;background:#f3f6f9;
 color:#45505c;font-size:14px}
details{margin-top:8px}summary{cursor:pointer;font-size:14px}
.turns{margin:4px 0;font-size:14px}
table{width:100%;border-collapse:collapse;font-size:14px;margin-top:8px}
td,th{padding:4px 12px 4px 0;border-bottom:1px solid #edf1f5;text-align:left}
th{color:#566270;font-weight:400;font-size:13px}
.n{text-align:right;white-space:nowrap;padding:4px 0 4px 12px;font-variant-numeric:tabular-nums}
.charts{display:grid;grid-template-columns:1fr 1fr;gap:14px 28px}
.chart{display:flex;flex-direction:column;justify-content:space-between}
.chart svg{width:100%;stroke-linejoin:round}.chart text{font-family:inherit!important}
.keys{display:flex;flex-wrap:wrap;align-items:flex-start;gap:6px 18px;margin:10px 0;font-size:13px}
td.key{white-space:nowrap}
.key>i{display:inline-block;width:18px;height:13px;margin-right:6px;vertical-align:-2px;
 border-radius:2px;box-shadow:inset 0 0 0 1px #0002}
.ramp{flex:0 1 380px;margin-left:auto;padding:0 20px;font-size:11px;color:#566270}
.ramp div{display:flex;justify-content:space-between}
.ramp span{display:flex;justify-content:center;width:0;white-space:nowrap}
.ramp i{flex:1;height:13px}
.frozen{background:repeating-linear-gradient(135deg,#bfe0f7 0 4px,#74b3e0 4px 6px)}
.unmoved{background:radial-gradient(#8894a0 22%,#fff 30%) 0 0/5px 5px}
.statistics,.partly{background:#a98bd6}.moved,.trains{background:#f08a3c}
.sometimes{background:#2fa596}.unknown,.empty{background:#d5dce3}.breach{background:#b3141c}
#map{--end:64px;--high:20px;font-size:12px}
#map.dense{--high:13px;font-size:11px}
.row,.axis{display:grid;grid-template-columns:var(--name) 1fr var(--end);white-space:nowrap}
.rows{position:relative}.row{margin-bottom:1px;line-height:var(--high)}
.row.many{--high:38px}.row:hover{background:#edf1f5}.row>div{display:flex}
.row>span:first-child{direction:rtl;overflow:hidden;text-overflow:ellipsis;padding-right:8px}
.row>span:last-child{text-align:right;color:#566270}
.accused>span{background:#b3141c;color:#fff!important;font-weight:700}
.accused .frozen{background:repeating-linear-gradient(135deg,#f6b9bc 0 4px,#b3141c 4px 6px)}
.axis{color:#566270;height:20px;font-size:12px}.axis>span{text-align:right;padding-right:18px}
.axis div{position:relative}.axis div span{position:absolute;transform:translateX(-50%)}
.over{position:absolute;inset:0 var(--end) 0 var(--name);pointer-events:none}
.over i{position:absolute;top:0;bottom:0;border-left:1px dashed #17507d}
.bars{display:flex;align-items:flex-end;height:110px}
.bars i{flex:1;border:solid #fff;border-width:0 2px;min-width:0}
.dense .bars i{border:0}.dense .bars .frozen{background:#74b3e0}
.band{display:flex;height:10px;margin-top:3px}
#network svg{display:block;width:100%;height:56px}
#network path{fill:none;stroke:#56627099;vector-effect:non-scaling-stroke}
.names{display:flex;justify-content:space-between;font-size:12px;color:#566270}
.names span{flex:1;text-align:center;overflow:hidden;text-overflow:ellipsis;white-space:nowrap}
.names b{font-weight:400;max-width:48%}
.stack{display:flex;height:26px;border-radius:4px;overflow:hidden}
.samples{display:grid;grid-template-columns:repeat(auto-fill,minmax(136px,1fr));gap:16px}
.samples.wide{grid-template-columns:repeat(auto-fill,minmax(min(100%,300px),1fr))}
.picture{position:relative;overflow:hidden;border-radius:4px}
.picture img{display:block;width:100%}.coarse img{image-rendering:pixelated}
.samples:not(.wide) img{aspect-ratio:1;object-fit:contain;background:#edf1f5}
.picture i{position:absolute}.true{border:1px dashed #fff;outline:1px dashed #000}
.found{border:1.5px solid var(--c)}
.found b{position:absolute;left:0;top:0;padding:0 2px;background:var(--c);color:#000;
 font:10px/13px system-ui,sans-serif;white-space:nowrap}
.sample p{margin:3px 0 0;font-size:13px}.sample .note{font-size:11px}
.hit{color:#14633f}.miss{color:#b3141c}
.guess{display:flex;justify-content:space-between;gap:6px;padding:0 4px;
 background:linear-gradient(90deg,#bfe5df var(--p),#f3f6f9 0)}.guess span+span{flex:none}
blockquote{margin:0;padding:8px 10px;background:#f3f6f9;border-radius:4px;font-size:14px}
dl{display:grid;grid-template-columns:max-content 1fr;gap:6px 20px;margin:0}
dt{color:#566270;font-size:13px}dd{margin:0;min-width:0}dd code{display:block}
@media(max-width:620px){.charts{grid-template-columns:1fr}
 header>div,main{padding:14px 10px}section{padding:14px 12px}
 h1{font-size:21px}dl{grid-template-columns:1fr;gap:2px}dd{margin-bottom:6px}#map{--end:60px}
 .names span{writing-mode:vertical-rl;text-align:left;max-height:110px;align-content:center}}
"""
