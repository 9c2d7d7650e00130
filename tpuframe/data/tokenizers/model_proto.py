"""The fields of a SentencePiece model file that tpuframe reads.

sentencepiece ships a generated module for them, but it imports only with a protobuf as new as the
one that generated it, and the package does not declare that. A schema works with any protobuf.
Fields that are not listed here are kept as they are when a model is parsed and written again.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

_SCHEMA = """
name: "tpuframe_sentencepiece.proto"
package: "tpuframe"
message_type {
  name: "Model"
  field { name: "pieces" number: 1 label: LABEL_REPEATED type_name: "Piece" }
  field { name: "trainer_spec" number: 2 type_name: "TrainerSpec" }
  field { name: "normalizer_spec" number: 3 type_name: "NormalizerSpec" }
}
message_type {
  name: "Piece"
  enum_type {
    name: "Type"
    value { name: "NORMAL" number: 1 }
    value { name: "UNKNOWN" number: 2 }
    value { name: "CONTROL" number: 3 }
    value { name: "USER_DEFINED" number: 4 }
    value { name: "UNUSED" number: 5 }
    value { name: "BYTE" number: 6 }
  }
  field { name: "piece" number: 1 type: TYPE_STRING }
  field { name: "score" number: 2 type: TYPE_FLOAT }
  field { name: "type" number: 3 type_name: "Type" }
}
message_type {
  name: "TrainerSpec"
  enum_type {
    name: "ModelType"
    value { name: "UNIGRAM" number: 1 }
    value { name: "BPE" number: 2 }
    value { name: "WORD" number: 3 }
    value { name: "CHAR" number: 4 }
  }
  field { name: "model_type" number: 3 type_name: "ModelType" }
  field { name: "byte_fallback" number: 35 type: TYPE_BOOL }
  field { name: "unk_piece" number: 45 type: TYPE_STRING default_value: "<unk>" }
  field { name: "eos_piece" number: 47 type: TYPE_STRING default_value: "</s>" }
  field { name: "pad_piece" number: 48 type: TYPE_STRING default_value: "<pad>" }
}
message_type {
  name: "NormalizerSpec"
  field { name: "precompiled_charsmap" number: 2 type: TYPE_BYTES }
  field { name: "add_dummy_prefix" number: 3 type: TYPE_BOOL default_value: "true" }
  field { name: "remove_extra_whitespaces" number: 4 type: TYPE_BOOL default_value: "true" }
}
"""
_MESSAGES = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)
ModelProto: Any = _MESSAGES["tpuframe.Model"]
Piece: Any = _MESSAGES["tpuframe.Piece"]
