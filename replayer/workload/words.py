"""Common words that cost one token each, with or without a space before them.

That holds in the byte-level BPE of GPT-2 and SmolLM2, the SentencePiece of T5 and XLM-R, and BERT's WordPiece.
"""

_TEXT = """
ability action add age agency air allow amount animal answer area arm art article artist ask author baby back bad ball
bank bed begin benefit best better big bill black blue board body book box boy break build buy call car card care case
cell center central change charge child choice church city class clear close cold college color come common company
control cost country course court create cup cut dark data day deal deep defense degree design doctor dog door drive
early easy effect end energy event example eye face fact factor fall family father feel few field figure film final
find fire first floor follow foot force form free friend full fund future game general get girl give glass goal good
great green ground group grow growth hair hand happy hard head health heart help high history hold home hot hour house
human image impact include issue job keep kind know land large last late law lead leader learn leave left leg let
letter level life light like line list little live local long loss lot love low main major make man market matter
media member memory message mind minute model money month mother move movie music name nation natural nature need
network new news next night north note number offer office oil old open order other own page paper parent part party
pass patient pay people period person phone picture piece place plan plant player point policy poor popular power
price problem process product program project public pull quality race radio raise rate reach read ready real reason
recent record red region report require rest result return right risk road rock role room rule run same scene school
science season second section sell send sense series service set short show side sign similar simple sit site size
skill small social son song sound source south space special spring staff stage stand star start state station stay
step stock stop store story street strong student study subject success support system table take talk tax team tell
term test thing think thought time top town trade tree trial truth try turn type use value view voice wait walk wall
watch water way week west white wide wife win window woman word work world write year young
"""
WORDS = tuple(_TEXT.split())
