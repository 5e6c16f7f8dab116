# A model that exists already. Other settings, such as +model.dropout=0, go to its template.
source: ???  # A hub name, a folder saved by transformers or by Plait, or a run id.
revision: main
